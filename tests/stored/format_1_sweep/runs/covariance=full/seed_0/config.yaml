format_version: 1
task: mixture
name: format_1_sweep/covariance=full
seed_everything: 0
model:
  vocabulary_size: 2
  epsilon: 1.0
  delta: 0.0
  covariance: full
  data_prior: null
  learn_data_prior: false
  teacher:
    class_path: vcc_lightning.MLPTeacher
    init_args:
      depth: 1
      width: 256
  learner:
    class_path: vcc_lightning.MixtureLearner
    init_args:
      components: 2
      depth: 1
      width: 256
      variance_floor: 1.0e-06
  recipe: fast
  standardise: true
  teacher_learning_rate: null
  learner_learning_rate: null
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
  max_steps: 20
