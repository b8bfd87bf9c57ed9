format_version: 1
task: lexicon
name: discrete
seed_everything: 0
model:
  epsilon: 1.0
  delta: 0.0
  data_prior: null
  hypothesis_prior:
    x: 2.0
    y: 1.0
    z: 1.0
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
