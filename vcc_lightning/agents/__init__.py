"""Teachers and learners: a context in, a torch distribution out."""

from vcc_lightning.agents.base import Learner, Teacher
from vcc_lightning.agents.convolutional import ConvLearner, ConvTeacher
from vcc_lightning.agents.learner import CategoricalLearner, GaussianLearner, MLPLearner
from vcc_lightning.agents.mixture import MixtureLearner
from vcc_lightning.agents.recurrent import GRULearner, GRUTeacher
from vcc_lightning.agents.teacher import MLPTeacher

__all__ = [
    "CategoricalLearner",
    "ConvLearner",
    "ConvTeacher",
    "GRULearner",
    "GRUTeacher",
    "GaussianLearner",
    "Learner",
    "MLPLearner",
    "MLPTeacher",
    "MixtureLearner",
    "Teacher",
]
