description: >
  What ε and δ buy, on the paper's five Gaussians with ten data. ε trades distortion for rate, until the teacher falls
  silent. δ holds the teacher's use of the data to the uniform prior.
base: gaussian5
model:
  teacher: {width: 64}
  # One layer can already give each datum any Gaussian.
  learner: {depth: 1}
trainer:
  max_steps: 1000
  val_check_interval: 500
grid:
  model.epsilon: [0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4]
  model.delta: [0, 1, 10]
seeds: [0, 1, 2]
figures:
  - {x: rate, y: distortion}
  - data_in_use
  - mutual_information
  - {x: model.delta, y: marginal_kl}
  - cc
