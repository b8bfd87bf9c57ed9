format_version: 1
task: lexicon
name: discrete
seed_everything: 0
model:
  epsilon: 0.8
  delta: 0.5
  data_prior: null
  hypothesis_prior: null
  minimisation: alternating
  pretrain: true
  rounds: null
  teacher:
    class_path: vcc_lightning.MLPTeacher
    init_args:
      depth: 2
      width: 12
  learner:
    class_path: vcc_lightning.CategoricalLearner
    init_args:
      depth: 2
      width: 12
  recipe: fast
  teacher_learning_rate: null
  learner_learning_rate: null
  member: null
  optimizer: null
  lr_scheduler: null
  init_from: null
  frozen: null
  warm_start_ready: false
data:
  path: table.csv
  size: null
  repeats: 1
  noise_scales: null
  long: null
  labels: both
  transpose: false
trainer:
  precision: 64-true
  max_steps: 20000
