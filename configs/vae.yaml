# The 5 Gaussians of Table 2 with data that are vectors: a VAE.
task: mixture
name: vae
model:
  data_dimension: 2
  teacher: {depth: 4, width: 64}
  learner: {depth: 4, width: 64}
trainer:
  max_steps: 6000
data:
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
