format_version: 1
task: lexicon
name: perturbation
seed_everything: 0
model:
  epsilon: 1.0
  delta: 0.0
  data_prior: null
  hypothesis_prior: null
  minimisation: joint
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
data:
  path: null
  size: 3
  repeats: 2
  noise_scales: [0.05, 0.1]
  long: null
  labels: null
  transpose: false
trainer:
  precision: 64-true
  max_steps: 60
