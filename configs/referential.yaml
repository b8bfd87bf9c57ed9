# A referential game on scikit-learn's digits. For your own pictures, add --data.path FOLDER --data.image_size 32.
task: points
name: referential
model:
  channel:
    class_path: vcc_lightning.Messages
    init_args: {vocabulary_size: 10, length: 4, ordered: true}
  likelihood: contrastive
  candidates: 32
  epsilon: 0.02
  teacher: vcc_lightning.ConvTeacher
  learner: vcc_lightning.ConvLearner
data:
  bundled: digits
  batch_size: 128
trainer:
  max_steps: 1500
