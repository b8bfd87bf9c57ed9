import numpy as np
import pytest
import torch
from helpers import generator, paper_mixture

from vcc_lightning import GaussianMixture
from vcc_lightning.datamodules.points import MixtureDataModule, PointsDataModule


@pytest.mark.parametrize(("components", "entropy"), [(1, 2.837877), (3, 2.771045), (5, 4.124663)])
def test_table_2_has_its_known_entropy(components, entropy):
    axis = torch.arange(-16, 16, 0.04, dtype=torch.float64)
    log_density = paper_mixture(components).log_density(torch.cartesian_prod(axis, axis))
    assert -(log_density.exp() * log_density).sum().item() * 0.04**2 == pytest.approx(entropy, abs=1e-6)


def test_samples_have_the_mixtures_moments():
    means, first, weights = np.array([[0.0, 0], [4, -2]]), np.array([[2, 1.2], [1.2, 1]]), np.array([0.25, 0.75])
    points = GaussianMixture(means.tolist(), [first.tolist(), np.eye(2).tolist()], [1, 3]).sample(400_000, generator())
    covariance = 0.25 * first + 0.75 * np.eye(2) + np.cov(means.T, aweights=weights, bias=True)
    np.testing.assert_allclose(points.mean(0), weights @ means, atol=0.02)
    np.testing.assert_allclose(points.T.cov(), covariance, atol=0.04)


def mixture_data(seed, batch_size=600):
    data = MixtureDataModule(paper_mixture(3), batch_size)
    data.load(seed)
    return data


def test_a_batch_depends_on_the_seed_and_the_step_alone():
    stream = iter(mixture_data(7).train_dataloader())
    first, second = next(stream), next(stream)
    torch.manual_seed(123)
    assert first.shape == (600, 2)
    assert torch.equal(mixture_data(7).batch(1), second)
    assert not torch.equal(first, second) and not torch.equal(mixture_data(8).batch(0), second)


def test_scoring_points_depend_on_the_seed_alone_and_are_used_for_nothing_else():
    data = mixture_data(0)
    assert len(data.scoring_points) == 100_000
    assert torch.equal(data.scoring_points, mixture_data(0, batch_size=5).scoring_points)
    drawn = torch.cat([data.scoring_points, data.sample(1000, "start"), data.sample(1000, "reference"), data.batch(0)])
    assert len(drawn[:, 0].unique()) == len(drawn)


def test_held_out_rows_reach_neither_training_nor_the_reference():
    data = PointsDataModule(np.arange(50.0), holdout=0.2)
    data.load(seed=0)
    seen = torch.cat([data.batch(0), data.batch(1), data.sample(50, "start"), data.sample(50, "reference")])
    seen, held = set(seen.flatten().tolist()), set(data.scoring_points.flatten().tolist())
    assert len(held) == 10 and seen == set(range(50)) - held
