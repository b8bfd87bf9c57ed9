"""Recipes: how training starts, and how fast it moves. `lexicon` and `phases` are for lexicons."""

from typing import Literal

RecipeName = Literal["fast", "paper"]
