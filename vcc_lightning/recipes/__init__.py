"""Recipes: how training starts, the loss of a step, and the learning rates. `lexicon` and `phases` are for lexicons."""
