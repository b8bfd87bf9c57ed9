# A VAE on scikit-learn's 8 × 8 digits. For your own images, add --data.path FOLDER.
task: points
name: digits
model:
  data_dimension: 8
  likelihood: bernoulli
  teacher: vcc_lightning.ConvTeacher
  learner: vcc_lightning.ConvLearner
data:
  bundled: digits
  batch_size: 128
trainer:
  max_steps: 1500
