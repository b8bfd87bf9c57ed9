# scikit-learn's digits as 4 tokens of 4 bits each. For your own pictures, add --data.path FOLDER.
task: points
name: tokeniser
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
