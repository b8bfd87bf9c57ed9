"""Which evaluator a module gets."""

from vcc_lightning.agents.likelihoods import ContrastiveLikelihood, DiscreteLikelihood, GaussianLikelihood
from vcc_lightning.channels.messages import Messages
from vcc_lightning.channels.symbols import Symbols
from vcc_lightning.channels.vectors import Vectors
from vcc_lightning.evaluation.base import Evaluator
from vcc_lightning.evaluation.games import GameEvaluator
from vcc_lightning.evaluation.messages import MessageEvaluator
from vcc_lightning.evaluation.pairs import PopulationEvaluator
from vcc_lightning.evaluation.symbols import SymbolEvaluator
from vcc_lightning.evaluation.vectors import VectorEvaluator
from vcc_lightning.modules.communication import CommunicationModule


def evaluator_for(module: CommunicationModule) -> Evaluator:
    """The evaluator for a CommunicationModule that a Trainer is fitting. Any channel can have the base evaluator."""
    channel_has_own_noise = module.channel.has_transition_matrix or not module.channel.has_known_noise
    match module.channel, module.likelihood:
        case _ if len(module.others):
            return PopulationEvaluator(module)
        case _, ContrastiveLikelihood():
            return GameEvaluator(module)
        case _ if channel_has_own_noise:
            return Evaluator(module)
        case Messages(), _:
            return MessageEvaluator(module)
        case _ if module.source.datum_shape:
            return Evaluator(module)
        case Vectors(is_reconstructing=True), _:
            return VectorEvaluator(module)
        case Symbols(is_reconstructing=True), GaussianLikelihood() | DiscreteLikelihood():
            return SymbolEvaluator(module)
    return Evaluator(module)
