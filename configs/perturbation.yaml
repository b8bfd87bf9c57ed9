# One size of Figure 6.1 of Hao, Jhaveri and Shafto (2023), with the fast recipe. For its panels (c) and (d),
# add --model.minimisation joint.
task: lexicon
name: perturbation
data:
  repeats: 20
  noise_scales: [0.02, 0.04, 0.06, 0.08, 0.1]
