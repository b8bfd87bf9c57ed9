format_version: 1
task: lexicon
name: discrete
seed_everything: 0
model:
  epsilon: 1.0
  delta: 0.0
  data_prior: null
  hypothesis_prior: null
  minimisation: alternating
  pretrain: true
  rounds: 2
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
  recipe: paper
  teacher_learning_rate: null
  learner_learning_rate: null
  member: null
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
  max_steps: 60
