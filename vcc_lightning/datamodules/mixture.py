"""Hypotheses drawn afresh from a distribution."""

from torch import Tensor
from torch.utils.data import DataLoader

from vcc_lightning.datamodules.base import HypothesisDataModule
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
        self.coordinates = [f"h{index + 1}" for index in range(points.shape[1])]

    def sample(self, size: int, purpose: str) -> Tensor:
        return super().sample(size, purpose).double()

    def test_dataloader(self) -> DataLoader:
        return self.in_batches(self.sample(_SCORING_POINTS, "test"))

    def predict_dataloader(self) -> DataLoader:
        return self.test_dataloader()
