# scikit-learn's digits as 4 tokens of 4 bits each. For your own embeddings or pictures, add --data.path.
task: points
name: tokeniser
model:
  channel:
    class_path: vcc_lightning.Messages
    init_args: {vocabulary_size: 16, length: 4}
  likelihood: squared_error
  teacher: {class_path: vcc_lightning.BeamTeacher}
  learner:
    class_path: vcc_lightning.AdditiveLearner
    init_args: {depth: 3}
  epsilon: 0.1
data:
  bundled: digits
  batch_size: 128
trainer:
  max_steps: 800
