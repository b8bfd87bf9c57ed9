format_version: 1
task: mixture
name: gaussian3
seed_everything: 0
model:
  vocabulary_size: 3
  epsilon: 1.0
  delta: 0.0
  covariance: diagonal
  data_prior: null
  learn_data_prior: false
  teacher:
    class_path: own_classes.NoisyTeacher
    init_args: {}
  learner:
    class_path: own_classes.LaplaceLearner
    init_args: {}
  recipe: fast
  standardise: true
  teacher_learning_rate: null
  learner_learning_rate: null
data:
  marginal:
    class_path: own_classes.Square
    init_args:
      side: 1.0
  batch_size: 600
trainer:
  precision: 64-true
  max_steps: 60
  log_every_n_steps: 100
