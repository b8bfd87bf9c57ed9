from itertools import product

import numpy as np
import pytest
import torch
from helpers import COVARIANCES, generator, normal
from own_classes import LaplaceLearner, NearestCentre
from torch import nn

from vcc_lightning import GaussianLearner, MixtureLearner, MLPTeacher, Symbols
from vcc_lightning.agents.likelihoods import GaussianLikelihood
from vcc_lightning.classical.gaussians import m_step
from vcc_lightning.recipes.warm_start import fit_learner


def pair_of(teacher, learner, size, dimension):
    channel, likelihood = Symbols(size), GaussianLikelihood()
    likelihood.shape = (dimension,)
    channel.double().connect(teacher.double(), learner.double(), likelihood, None)
    return channel


def some_meanings(size, dimension, covariance, components=1):
    points = normal(200, dimension) @ normal(dimension, dimension, seed=1)
    return m_step(points, (normal(size * components, dimension, seed=2) @ points.T).softmax(0), size, covariance, 1e-6)


@pytest.fixture(autouse=True)
def seeded_weights():
    torch.manual_seed(0)


@pytest.mark.parametrize("teacher", [MLPTeacher, NearestCentre])
@pytest.mark.parametrize(
    ("learner", "covariance"), [*product([GaussianLearner, MixtureLearner], COVARIANCES), (LaplaceLearner, "diagonal")]
)
def test_every_pair_gives_normalised_distributions_in_the_datas_units(teacher, learner, covariance):
    channel = pair_of(teacher(2, 3), learner(3, 2, covariance), 3, 2)
    scale = torch.tensor([0.01, 30])
    channel.fit_units(1000 + normal(100, 2) * scale, ["teacher", "learner"])
    axis = torch.arange(-14, 14, 0.1, dtype=torch.float64)
    grid = 1000 + torch.cartesian_prod(axis, axis) * scale

    log_teacher, log_learner, *_ = channel(grid)

    assert (log_teacher.exp().sum(0) - 1).abs().max() < 1e-12
    assert (log_learner.exp().sum(1) * 0.1**2 * scale.prod()).tolist() == pytest.approx([1, 1, 1], abs=3e-3)
    torch.testing.assert_close(channel.infer(channel.all_data()).log_prob(grid[:, None]).T, log_learner)
    (log_teacher.mean() + log_learner.mean()).backward()
    assert all(weight.grad.isfinite().all() for weight in channel.parameters() if weight.requires_grad)


def test_the_default_networks_are_the_papers():
    for agent, inputs, outputs in ((MLPTeacher(2, 10), 2, 10), (GaussianLearner(10, 2, "diagonal"), 10, 4)):
        assert [type(layer) for layer in agent.network] == [nn.Linear, nn.ReLU, nn.Linear, nn.ReLU, nn.Linear]
        assert [layer.weight.shape for layer in agent.network[::2]] == [(256, inputs), (256, 256), (outputs, 256)]


def test_a_teacher_of_depth_one_is_linear():
    (layer,) = MLPTeacher(2, 3, depth=1).network
    assert layer.weight.shape == (3, 2)


@pytest.mark.parametrize("covariance", COVARIANCES)
@pytest.mark.parametrize(("size", "dimension", "depth"), [(1, 1, 3), (6, 3, 1), (40, 4, 3), (6, 2, 9)])
@pytest.mark.parametrize(("family", "components"), [(GaussianLearner, 1), (MixtureLearner, 3)])
def test_gaussians_are_written_into_the_learner_exactly(family, components, covariance, size, dimension, depth):
    gaussians = some_meanings(size, dimension, covariance, components)
    learner = family(size, dimension, covariance, depth=depth).double()
    assert learner.assign(gaussians)
    points = normal(10, dimension)
    np.testing.assert_allclose(
        -learner(torch.arange(size)).log_prob(points[:, None]).T.detach(), gaussians.cost(points), rtol=1e-6
    )


def test_a_learner_that_cannot_be_written_to_is_fitted_by_steps():
    mixtures = some_meanings(4, 2, "diagonal")
    channel = pair_of(MLPTeacher(2, 4), LaplaceLearner(4, 2, "diagonal"), 4, 2)
    fit_learner(channel, mixtures, generator())
    belief, gaussians = channel.learner(channel.all_data()).base_dist, mixtures.components
    # The likeliest Laplace for a Gaussian has its median, and its mean absolute deviation as the scale.
    np.testing.assert_allclose(belief.loc.detach(), gaussians.mean, atol=0.05)
    np.testing.assert_allclose(belief.scale.detach(), (2 / np.pi * gaussians.spread).sqrt(), rtol=0.05)


@pytest.mark.parametrize("covariance", COVARIANCES)
def test_the_variance_floor_holds_and_keeps_a_gradient(covariance):
    learner = GaussianLearner(1, 1, covariance, depth=1, variance_floor=0.01).double()
    for weight in learner.parameters():
        nn.init.constant_(weight, -20)
    variance = learner(torch.tensor([0])).variance.sum()
    variance.backward()
    assert variance.item() == pytest.approx(0.01)
    assert any(weight.grad is not None and weight.grad.abs().sum() > 0 for weight in learner.parameters())
