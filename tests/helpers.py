import math

import torch

from vcc_lightning import GaussianMixture
from vcc_lightning.exact.em import GaussianProblem
from vcc_lightning.runs.configs import read_config

SMALL = {"vocabulary_size": 3, "teacher": {"width": 16}, "learner": {"width": 16}}
SMALL_FLAGS = "--model.vocabulary_size 3 --model.teacher.width 16 --model.learner.width 16"
COVARIANCES = ["diagonal", "full", "tied", "spherical"]


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=generator(seed), dtype=torch.float64)


def paper_mixture(components):
    return GaussianMixture(**read_config(f"gaussian{components}")["data"]["marginal"]["init_args"])


def gaussian_problem(size, covariance, *, epsilon=1.0, delta=0.0, learn=False):
    uniform = torch.full((size,), -math.log(size), dtype=torch.float64)
    return GaussianProblem(epsilon, delta, uniform, learn, covariance, 1e-6)
