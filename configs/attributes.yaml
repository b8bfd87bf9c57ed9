# Messages about 3 attributes of 4 values. For your own table, add --data.path FILE.
task: points
name: attributes
model:
  vocabulary_size: 4
  message_length: 3
  likelihood: categorical
  epsilon: 0.5
data:
  bundled: attributes
  holdout: 0
