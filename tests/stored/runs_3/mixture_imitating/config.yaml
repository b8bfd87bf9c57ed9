format_version: 1
task: mixture
name: gaussian3
seed_everything: 0
model:
  vocabulary_size: 3
  epsilon: 1.0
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
  likelihood: gaussian
  message_length: null
  estimator: auto
  channel: null
  candidates: null
  attribute_values: null
  observation_shape: null
  skip_connection: false
  stop_early: false
  warm_start_ready: false
data:
  marginal:
    class_path: vcc_lightning.GaussianMixture
    init_args:
      means:
      - [1.8705, -1.4432]
      - [0.4894, -0.5546]
      - [-0.1615, 0.4268]
      covariances:
      - - [2.8894, -1.8727]
        - [-1.8727, 1.2738]
      - - [4.6205, 1.9951]
        - [1.9951, 0.8835]
      - - [0.9581, -0.139]
        - [-0.139, 0.293]
      weights: null
  batch_size: 600
trainer:
  precision: 64-true
  max_steps: 60
