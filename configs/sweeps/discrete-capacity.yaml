description: >
  How wide the networks must be to find the exact plan of a random 20 × 20 lexicon. Both agents have the same width,
  and each seed draws its own lexicon. Any plan with both marginals has a cc of 0, so a narrow network pays in
  information, and not in cc.
base: discrete
data:
  size: 20
grid:
  width:
    1: {model.teacher.width: 1, model.learner.width: 1}
    2: {model.teacher.width: 2, model.learner.width: 2}
    4: {model.teacher.width: 4, model.learner.width: 4}
    8: {model.teacher.width: 8, model.learner.width: 8}
    12: {model.teacher.width: 12, model.learner.width: 12}
    16: {model.teacher.width: 16, model.learner.width: 16}
    20: {model.teacher.width: 20, model.learner.width: 20}
    32: {model.teacher.width: 32, model.learner.width: 32}
    64: {model.teacher.width: 64, model.learner.width: 64}
seeds: [0, 1, 2]
figures: [l1_to_exact, mutual_information]
