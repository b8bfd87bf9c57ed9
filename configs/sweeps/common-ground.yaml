description: >
  What the limits on each agent cost, on the paper's three and five Gaussians: the teacher's depth and width, the
  learner's family, and the number of data, K. At ε = 1 and δ = 0, agents without limits would reach a cc of 0.
model:
  # One layer can already give each datum any Gaussians.
  learner: {depth: 1}
trainer:
  max_steps: 800
  val_check_interval: 800
grid:
  teacher:
    linear: {model.teacher.depth: 1}
    2x4: {model.teacher.depth: 2, model.teacher.width: 4}
    2x64: {model.teacher.depth: 2, model.teacher.width: 64}
    3x64: {model.teacher.depth: 3, model.teacher.width: 64}
  learner:
    diagonal: {model.covariance: diagonal}
    full: {model.covariance: full}
    mixture of 3: {model.covariance: full, model.learner: vcc_lightning.MixtureLearner, model.learner.components: 3}
  game:
    3 Gaussians, K = 2: {config: gaussian3, model.vocabulary_size: 2}
    3 Gaussians, K = 3: {config: gaussian3, model.vocabulary_size: 3}
    5 Gaussians, K = 2: {config: gaussian5, model.vocabulary_size: 2}
    5 Gaussians, K = 5: {config: gaussian5, model.vocabulary_size: 5}
seeds: [0, 1, 2]
figures: [cc, mutual_information]
