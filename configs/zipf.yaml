# Messages of varying length for 30 meanings whose frequencies follow Zipf's law.
task: points
name: zipf
model:
  channel:
    class_path: vcc_lightning.Messages
    init_args: {vocabulary_size: 4, length: 4, end_probability: 0.3}
  likelihood: categorical
  epsilon: 0.2
data:
  bundled: zipf
  holdout: 0
