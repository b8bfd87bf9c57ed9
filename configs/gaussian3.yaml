# 3 Gaussians, from Table 2 of Hao, Jhaveri and Shafto (2023), with the fast recipe.
task: mixture
name: gaussian3
model:
  vocabulary_size: 3
data:
  marginal:
    class_path: vcc_lightning.GaussianMixture
    init_args:
      means:
        - [1.8705, -1.4432]
        - [0.4894, -0.5546]
        - [-0.1615, 0.4268]
      covariances:
        - [[2.8894, -1.8727], [-1.8727, 1.2738]]
        - [[4.6205, 1.9951], [1.9951, 0.8835]]
        - [[0.9581, -0.139], [-0.139, 0.293]]
