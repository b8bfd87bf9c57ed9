# Messages about 3 attributes of 10 values, scored on combinations that training never showed.
task: points
name: triples
model:
  vocabulary_size: 20
  message_length: 4
  likelihood: categorical
  epsilon: 0.1
data:
  bundled: triples
  batch_size: 128
trainer:
  max_steps: 1500
