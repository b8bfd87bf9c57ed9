base: gaussian3
model:
  vocabulary_size: 2
  teacher: {depth: 1}
  learner: {class_path: vcc_lightning.MixtureLearner, init_args: {components: 2, depth: 1}}
trainer: {max_steps: 20}
grid:
  model.covariance: [full]
figures: [cc]
