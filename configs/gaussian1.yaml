# 1 Gaussian, from Table 2 of Hao, Jhaveri and Shafto (2023), with the fast recipe.
task: mixture
name: gaussian1
model:
  vocabulary_size: 3
data:
  marginal:
    class_path: vcc_lightning.GaussianMixture
    init_args:
      means:
        - [0.0, 0.0]
      covariances:
        - [[1.0, 0.0], [0.0, 1.0]]
