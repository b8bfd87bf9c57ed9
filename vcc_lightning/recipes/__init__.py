"""Recipes: how training starts, and how fast it moves. `base` and `fast` are for points, `lexicon` for lexicons."""

from typing import Literal

from vcc_lightning.recipes.base import PaperRecipe, Recipe
from vcc_lightning.recipes.fast import FastRecipe

RecipeName = Literal["fast", "paper"]
RECIPES: dict[RecipeName, type[Recipe]] = {"fast": FastRecipe, "paper": PaperRecipe}
