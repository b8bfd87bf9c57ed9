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
    class_path: own_classes.NearestCentre
    init_args:
      sharpness: 2.0
  learner:
    class_path: own_classes.TableLearner
    init_args:
      gain: 5.0
  recipe: fast
  teacher_learning_rate: null
  learner_learning_rate: null
  member: null
data:
  path: null
  size: 3
  repeats: 1
  noise_scales: null
  long: null
  labels: null
  transpose: false
trainer:
  precision: 64-true
  max_steps: 60
