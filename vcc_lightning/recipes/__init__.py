"""Ways to train a pair: where it starts, what each step minimises, and how fast it moves."""

from typing import Literal

from vcc_lightning.recipes.base import Recipe
from vcc_lightning.recipes.fast import FastRecipe
from vcc_lightning.recipes.paper import PaperRecipe

RecipeName = Literal["fast", "paper"]
RECIPES: dict[RecipeName, type[Recipe]] = {"fast": FastRecipe, "paper": PaperRecipe}
