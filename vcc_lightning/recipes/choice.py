"""Which start a channel gets."""

from vcc_lightning.agents.likelihoods import DiscreteLikelihood, GaussianLikelihood
from vcc_lightning.channels.base import Channel
from vcc_lightning.channels.messages import Messages
from vcc_lightning.channels.symbols import Symbols
from vcc_lightning.channels.vectors import Vectors
from vcc_lightning.recipes.annealing import start_annealing
from vcc_lightning.recipes.exact_teacher import ExactTeacher, GaussianTeacher
from vcc_lightning.recipes.plan import Plan, RecipeName, Start
from vcc_lightning.recipes.symbols import start_classes, start_gaussians
from vcc_lightning.recipes.tokens import start_tokens
from vcc_lightning.recipes.vectors import start_vectors


def exact_teacher_for(recipe: RecipeName, channel: Channel) -> ExactTeacher | None:
    """The exact teacher that the start of a connected `channel` will fit, if EM can start that channel."""
    if (
        recipe == "paper"
        or not (isinstance(channel, Symbols) and channel.is_reconstructing)
        or channel.has_transition_matrix
    ):
        return None
    if isinstance(channel.likelihood, GaussianLikelihood):
        return GaussianTeacher(channel)
    return ExactTeacher(channel) if isinstance(channel.likelihood, DiscreteLikelihood) else None


def start_agents(recipe: RecipeName, channel: Channel, exact_teacher: ExactTeacher | None, start: Start) -> Plan:
    """Prepare the agents of `channel` for the first step. The paper's recipe leaves them at their random weights."""
    match channel, exact_teacher:
        case _ if recipe == "paper":
            return Plan()
        case _ if start.has_given_data:
            return start_annealing(channel, start)._replace(opening_share=0.0, annealed_from=None)
        case Symbols() as symbols, GaussianTeacher() as gaussian:
            return start_gaussians(symbols, gaussian, start)
        case Symbols() as symbols, ExactTeacher() as exact:
            return start_classes(symbols, exact, start)
        case Vectors() as vectors, _:
            return start_vectors(vectors, start)
        case Messages(training_estimator="beam") as messages, _:
            return start_tokens(messages, start)
    return start_annealing(channel, start)
