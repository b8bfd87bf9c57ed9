# One size of Figure 6.1 of Hao, Jhaveri and Shafto (2023), trained as in their sections 6.3.2 and 6.3.3.
task: lexicon
name: paper-perturbation
trainer:
  max_steps: 50000
  precision: 32-true
model:
  recipe: paper
  pretrain: true
  teacher:
    init_args: {depth: 3, width: 256}
  learner:
    init_args: {depth: 3, width: 256}
data:
  repeats: 20
  noise_scales: [0.02, 0.04, 0.06, 0.08, 0.1]
