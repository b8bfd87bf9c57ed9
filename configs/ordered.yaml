# scikit-learn's digits as 4 ordered symbols of 16 levels, from a teacher that is a network.
task: points
name: ordered
model:
  channel:
    class_path: vcc_lightning.Messages
    init_args: {vocabulary_size: 16, length: 4, ordered: true}
  likelihood: bernoulli
  epsilon: 0.1
data:
  bundled: digits
  batch_size: 128
trainer:
  max_steps: 800
