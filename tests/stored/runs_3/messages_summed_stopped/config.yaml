format_version: 1
task: points
name: attributes
seed_everything: 0
model:
  vocabulary_size: 4
  epsilon: 0.5
  delta: 2.0
  covariance: diagonal
  data_prior: null
  learn_data_prior: false
  teacher:
    class_path: vcc_lightning.MLPTeacher
    init_args:
      depth: 2
      width: 12
  learner:
    class_path: vcc_lightning.GaussianLearner
    init_args:
      depth: 2
      width: 12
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
  data_dimension: null
  likelihood: categorical
  message_length: 3
  estimator: auto
  channel: null
  candidates: null
  attribute_values: null
  observation_shape: null
  skip_connection: false
  stop_early: false
  warm_start_ready: false
data:
  path: null
  columns: [colour, shape, size]
  holdout: 0.0
  batch_size: 32
  bundled: attributes
  image_size: null
trainer:
  precision: 64-true
  max_steps: 60
