format_version: 1
task: points
name: digits
seed_everything: 0
model:
  vocabulary_size: null
  epsilon: 1.0
  delta: 0.0
  covariance: diagonal
  data_prior: null
  learn_data_prior: false
  teacher:
    class_path: vcc_lightning.ConvTeacher
    init_args:
      channels: 2
      width: 6
  learner:
    class_path: vcc_lightning.ConvLearner
    init_args:
      channels: 2
      width: 6
      variance_floor: 1.0e-06
  recipe: fast
  standardise: true
  teacher_learning_rate: null
  learner_learning_rate: null
  optimizer: null
  lr_scheduler: null
  init_from: null
  frozen: null
  hypothesis_shape: null
  data_dimension: 2
  likelihood: bernoulli
  message_length: null
  estimator: auto
data:
  path: table.npy
  columns: null
  holdout: 0.1
  batch_size: 32
  bundled: digits
trainer:
  precision: 64-true
  max_steps: 60
