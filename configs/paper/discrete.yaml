# One size of Table 1 of Hao, Jhaveri and Shafto (2023), trained as in their sections 6.3.1 and 6.3.3.
task: lexicon
name: paper-discrete
trainer:
  max_steps: 50000
  precision: 32-true
model:
  recipe: paper
  pretrain: false
  teacher:
    init_args: {depth: 3, width: 256}
  learner:
    init_args: {depth: 3, width: 256}
