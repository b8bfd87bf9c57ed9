"""Hypotheses drawn afresh from a distribution."""

from torch import Tensor
from torch.utils.data import DataLoader

from vcc_lightning.datamodules.hypotheses import HypothesisDataModule, numbered_coordinates
from vcc_lightning.errors import InputError
from vcc_lightning.marginals import Marginal

_SCORING_POINTS = 100_000


class MixtureDataModule(HypothesisDataModule):
    """Hypotheses drawn afresh from a distribution.

    Args:
        marginal: The hypothesis prior ν: a GaussianMixture, or your own Marginal by class_path.
        batch_size: The number of fresh points in each step.
    """

    def __init__(self, marginal: Marginal, batch_size: int = 600) -> None:
        super().__init__(batch_size)
        if not isinstance(marginal, Marginal):
            raise InputError(f"data.marginal must be a GaussianMixture or a Marginal; got {type(marginal).__name__}")
        self.marginal = marginal

    def load(self, seed: int) -> None:
        self.seed = seed
        points = self.sample(_SCORING_POINTS, "validation")
        name = type(self.marginal).__name__
        if points.ndim != 2 or len(points) != _SCORING_POINTS:
            raise InputError(f"{name}.sample must return [count, D] hypotheses; got shape {list(points.shape)}")
        if not points.isfinite().all():
            raise InputError(f"{name}.sample returned values that are not finite")
        self.scoring_points, self.scored_on = points, "fresh points"
        self.dimension, self.coordinates = points.shape[1], numbered_coordinates(points.shape[1])

    def test_points(self) -> Tensor:
        self.require_loaded()
        return self.sample(_SCORING_POINTS, "test")

    def test_dataloader(self) -> DataLoader:
        return self.in_batches(self.test_points())

    def predict_dataloader(self) -> DataLoader:
        return self.test_dataloader()
