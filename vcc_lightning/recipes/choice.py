"""Which recipe a channel gets."""

from vcc_lightning.agents.likelihoods import DiscreteLikelihood, GaussianLikelihood
from vcc_lightning.channels import Channel, Messages, Symbols, Vectors
from vcc_lightning.objective import Objective
from vcc_lightning.recipes import RecipeName
from vcc_lightning.recipes.annealing import AnnealingRecipe, MessageRecipe
from vcc_lightning.recipes.base import PaperRecipe, Recipe
from vcc_lightning.recipes.classes import ClassRecipe
from vcc_lightning.recipes.fast import FastRecipe
from vcc_lightning.recipes.vectors import VectorRecipe


def recipe_for(name: RecipeName, objective: Objective, channel: Channel) -> Recipe:
    """The recipe of that `name` for a connected `channel`. Any channel without a recipe of its own is annealed."""
    if name == "paper":
        return PaperRecipe(objective)
    if channel.has_transition_matrix:
        return AnnealingRecipe(objective)
    match channel, channel.likelihood:
        case Vectors(), _:
            return VectorRecipe(objective)
        case Messages() as messages, _:
            return MessageRecipe(objective, messages)
        case Symbols(is_reconstructing=True) as symbols, GaussianLikelihood():
            return FastRecipe(objective, symbols)
        case Symbols(is_reconstructing=True) as symbols, DiscreteLikelihood():
            return ClassRecipe(objective, symbols)
    return AnnealingRecipe(objective)
