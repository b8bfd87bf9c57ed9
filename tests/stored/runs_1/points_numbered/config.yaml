format_version: 1
task: points
name: points
seed_everything: 0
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
data:
  path: table.csv
  columns: ['0', '1', id]
  holdout: 0.1
  batch_size: 600
trainer:
  precision: 64-true
  max_steps: 60
