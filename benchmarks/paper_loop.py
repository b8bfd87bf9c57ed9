"""The paper's recipe for `gaussian5`, as one would write it in plain torch. It logs nothing."""

import math
import time
from itertools import repeat
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from vcc_lightning.runs.trainer import quiet_lightning

_CONFIG = yaml.safe_load((Path(__file__).parents[1] / "configs/paper/gaussian5.yaml").read_text())
MIXTURE = _CONFIG["data"]["marginal"]["init_args"]
_MEANS, _FACTORS = torch.tensor(MIXTURE["means"]), torch.linalg.cholesky(torch.tensor(MIXTURE["covariances"]))
STEPS, BATCH, DATA, WIDTH = 20_000, 600, 10, 256


def _network(inputs: int, outputs: int) -> nn.Module:
    hidden = (nn.Linear(inputs, WIDTH), nn.ReLU(inplace=True), nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True))
    return nn.Sequential(*hidden, nn.Linear(WIDTH, outputs))


def _sample(count: int) -> Tensor:
    chosen = torch.randint(len(_MEANS), (count,))
    return _MEANS[chosen] + (_FACTORS[chosen] * torch.randn(count, 1, 2)).sum(-1)


class Agents(LightningModule):
    """A plain loop uses it as any other torch module."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.teacher, self.learner, self.one_hot = _network(2, DATA), _network(DATA, 4), torch.eye(DATA)
        self.steps = steps

    def training_step(self, points: Tensor) -> Tensor:
        log_teacher = self.teacher(points).log_softmax(1)
        mean, log_variance = self.learner(self.one_hot).chunk(2, 1)
        cost = ((points[:, None] - mean).square() / log_variance.exp() + log_variance).sum(-1) / 2
        return (log_teacher.exp() * (cost + log_teacher)).sum(1).mean() + math.log(2 * math.pi * DATA)

    def configure_optimizers(self) -> dict[str, Any]:
        optimizer = torch.optim.Adam(self.parameters(), 5e-4, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.steps, 1e-5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def train(steps: int, seed: int) -> tuple[float, float]:
    """The seconds that the steps took, and the cc that they reached."""
    torch.manual_seed(seed)
    agents = Agents(steps)
    made = agents.configure_optimizers()
    optimizer, schedule = made["optimizer"], made["lr_scheduler"]["scheduler"]
    started = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        agents.training_step(_sample(BATCH)).backward()
        optimizer.step()
        schedule.step()
    taken = time.perf_counter() - started
    with torch.no_grad():
        points = _sample(100_000)
        densities = torch.distributions.MultivariateNormal(_MEANS, scale_tril=_FACTORS).log_prob(points[:, None])
        return taken, float(agents.training_step(points) + densities.logsumexp(1).mean() - math.log(len(_MEANS)))


def train_in_lightning(steps: int, seed: int) -> float:
    """The seconds that the same steps take in a Trainer with everything switched off."""
    torch.manual_seed(seed)
    agents = Agents(steps)
    with quiet_lightning():
        trainer = Trainer(accelerator="cpu", max_steps=steps, barebones=True)
        started = time.perf_counter()
        trainer.fit(agents, map(_sample, repeat(BATCH)))
    return time.perf_counter() - started


def large_products(steps: int) -> float:
    """Seconds for the teacher's middle layer alone: forward, and the gradients of its input and its weights."""
    signal, gradient, weight = torch.randn(BATCH, WIDTH), torch.randn(BATCH, WIDTH), torch.randn(WIDTH, WIDTH)
    started = time.perf_counter()
    for _ in range(steps):
        _ = signal @ weight.T, gradient @ weight, gradient.T @ signal
    return time.perf_counter() - started
