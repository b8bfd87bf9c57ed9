# 5 Gaussians, from Table 2 of Hao, Jhaveri and Shafto (2023), trained as in their section 6.3.3.
task: mixture
name: paper-gaussian5
trainer:
  max_steps: 20000
model:
  vocabulary_size: 10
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
        - [-2.5486, -4.5255]
        - [1.0328, 4.2199]
        - [-0.4467, -2.6998]
        - [5.6779, 0.3771]
        - [3.3328, 0.1242]
      covariances:
        - [[0.1233, -0.0038], [-0.0038, 0.2399]]
        - [[3.1931, -0.1261], [-0.1261, 3.2483]]
        - [[1.4428, -0.9623], [-0.9623, 1.0269]]
        - [[0.2698, -0.7867], [-0.7867, 3.1732]]
        - [[4.5678, 1.9727], [1.9727, 2.1902]]
