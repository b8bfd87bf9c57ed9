description: >
  What ε and δ buy, on the paper's five Gaussians with seven data. ε trades distortion for rate, until the teacher falls
  silent. δ holds the teacher's use of the data to the uniform prior.
base: gaussian5
model:
  vocabulary_size: 7
  teacher: {width: 64}
  # One layer can already give each datum any Gaussian.
  learner: {depth: 1}
trainer:
  max_steps: 1000
  val_check_interval: 500
grid:
  model.epsilon: [0, 0.5, 1, 1.25, 1.5, 2, 2.5, 3, 4]
  model.delta: [0, 1, 10]
seeds: [0, 1, 2]
figures:
  - {x: rate, y: distortion}
  - data_in_use
  - distinct_data
  - mutual_information
  - marginal_kl
  - cc
