# 1 Gaussian, from Table 2 of Hao, Jhaveri and Shafto (2023), trained as in their section 6.3.3.
task: mixture
name: paper-gaussian1
trainer:
  max_steps: 20000
model:
  vocabulary_size: 3
  covariance: diagonal
  recipe: paper
  standardise: false
  teacher:
    init_args: {depth: 3, width: 256}
  learner:
    init_args: {depth: 3, width: 256}
data:
  batch_size: 600
  marginal:
    class_path: vcc_lightning.GaussianMixture
    init_args:
      means:
        - [0.0, 0.0]
      covariances:
        - [[1.0, 0.0], [0.0, 1.0]]
