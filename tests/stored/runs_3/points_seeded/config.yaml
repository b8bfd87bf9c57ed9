format_version: 1
task: points
name: points
seed_everything: 3
model:
  vocabulary_size: 2
  epsilon: 1.0
  delta: 0.0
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
  likelihood: gaussian
  message_length: null
  estimator: auto
  channel: null
  candidates: null
  attribute_values: null
  observation_shape: null
  skip_connection: false
  stop_early: true
  warm_start_ready: false
data:
  path: table.npy
  columns: ['0', '1']
  holdout: 0.1
  batch_size: 32
  bundled: null
  image_size: null
trainer:
  precision: 64-true
  max_steps: 60
