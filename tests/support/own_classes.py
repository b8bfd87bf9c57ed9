"""What a user might plug in by class_path."""

import math
import signal
import time
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.distributions import Categorical, Independent, Laplace, Poisson

import vcc_lightning as vcc


class Square(vcc.Marginal):
    def __init__(self, side: float = 1.0):
        self.side = side

    def sample(self, count, generator):
        return self.side * torch.rand(count, 2, generator=generator)


class NearestCentre(vcc.Teacher):
    def __init__(self, dimension: int, vocabulary_size: int, sharpness: float = 2.0):
        super().__init__()
        self.centres, self.sharpness = nn.Parameter(torch.randn(vocabulary_size, dimension)), sharpness

    def forward(self, context):
        return Categorical(logits=-self.sharpness * (context[:, None] - self.centres).square().sum(-1))


class LaplaceLearner(vcc.Learner):
    def __init__(self, vocabulary_size: int, dimension: int, covariance: str):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(vocabulary_size, 2 * dimension))

    def forward(self, context):
        centre, log_scale = self.table[context].chunk(2, -1)
        return Independent(Laplace(centre, log_scale.exp()), 1)


class WithoutEventShape(LaplaceLearner):
    def forward(self, context):
        return super().forward(context).base_dist


class TableLearner(vcc.Learner):
    """For a lexicon: a row of logits for each datum."""

    def __init__(self, vocabulary_size: int, hypotheses: int, gain: float = 5.0):
        super().__init__()
        self.table, self.gain = nn.Embedding(vocabulary_size, hypotheses), gain

    def forward(self, context):
        return Categorical(logits=self.gain * self.table(context))


class RecurrentLearner(vcc.Learner):
    """For a lexicon. On a GPU, cuDNN refuses a GRU's backward pass in evaluation mode."""

    def __init__(self, vocabulary_size: int, hypotheses: int):
        super().__init__()
        self.embedding, self.gru = nn.Embedding(vocabulary_size, 8), nn.GRU(8, hypotheses)

    def forward(self, context):
        return Categorical(logits=self.gru(self.embedding(context)[None])[1][0])


class NoisyTeacher(vcc.Teacher):
    """It draws numbers and keeps statistics while it trains."""

    def __init__(self, dimension: int, vocabulary_size: int):
        super().__init__()
        layers = nn.Linear(dimension, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, vocabulary_size)
        self.network = nn.Sequential(*layers)

    def forward(self, context):
        return Categorical(logits=self.network(context))


class SignalAt(Callback):
    def __init__(self, step: int, name: str = "SIGTERM", rank: int = 0):
        self.step, self.name, self.rank = step, name, rank

    def on_train_batch_start(self, trainer, *_):
        # A resumed run has this callback too, and starts after its step.
        if (trainer.global_step + 1, trainer.global_rank) == (self.step, self.rank):
            signal.raise_signal(signal.Signals[self.name])


class RuinLastRank(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_rank == trainer.world_size - 1:
            next(module.parameters()).detach().fill_(torch.nan)


class Mishap(Callback):
    """Ends the run badly, for as long as the working directory has no file named mended."""

    def __init__(self, kind: str = "none"):
        self.kind = kind

    def on_train_batch_end(self, trainer, module, *_):
        if self.kind == "none" or Path("mended").exists():
            return
        if self.kind == "killed":
            signal.raise_signal(signal.SIGKILL)
        raise KeyError("<b>")


class Linger(Callback):
    """Waits at a step of one seed, for as long as the working directory has a file named linger."""

    def __init__(self, step: int, seed: int):
        self.step, self.seed = step, seed

    def on_train_batch_start(self, trainer, *_):
        while (trainer.global_step, trainer.datamodule.seed) == (self.step, self.seed) and Path("linger").exists():
            Path("lingering").touch()
            time.sleep(0.02)


class Counts(vcc.Likelihood):
    def distribution(self, outputs, dimension, variance_floor):
        return Independent(Poisson(outputs.exp()), 1)


class Erasure(vcc.Channel):
    """With `chance` the learner hears the blank, which is symbol K."""

    def __init__(self, vocabulary_size: int = 3, chance: float = 0.3):
        super().__init__(vocabulary_size)
        self.chance, self.learner_inputs = chance, vocabulary_size + 1

    def transition_matrix(self):
        return torch.cat([(1 - self.chance) * torch.eye(self.size), torch.full((self.size, 1), self.chance)], 1)


class ErasureInForward(vcc.Channel):
    """The same channel, whose noise only its `forward` knows."""

    def __init__(self, vocabulary_size: int = 3, chance: float = 0.3):
        super().__init__(vocabulary_size)
        self.chance, self.learner_inputs = chance, vocabulary_size + 1

    def forward(self, hypotheses, noise=None):
        log_learner = self.log_learner(hypotheses, torch.arange(self.learner_inputs, device=hypotheses.device))
        expected = (1 - self.chance) * log_learner[:-1] + self.chance * log_learner[-1]
        return self.exact_sums(self.log_teacher(hypotheses), expected)


class Markov(torch.nn.Module):
    """A prior in which each symbol depends on the one before. The table's last row is for the first symbol."""

    def __init__(self, size: int = 3):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(size + 1, size, generator=torch.Generator().manual_seed(0)))

    def forward(self, prefix):
        return self.table[prefix[:, -1]] if prefix.shape[1] else self.table[-1].expand(len(prefix), -1)


class CachingTeacher(vcc.Teacher):
    """Its cache is a list of its earlier states, as a transformer's is."""

    def __init__(self, dimension, vocabulary_size):
        super().__init__()
        self.length, self.start = vocabulary_size.length, torch.nn.Linear(math.prod(np.atleast_1d(dimension)), 8)
        self.heard, self.head = torch.nn.Embedding(vocabulary_size, 8), torch.nn.Linear(8, vocabulary_size)

    def forward(self, context):
        return vcc.Autoregressive(self.start(context.flatten(1)), self.speak, self.length)

    def speak(self, context, prefix, cache):
        cache = [context] if cache is None else [*cache, self.heard(prefix[:, -1])]
        return self.head(sum(cache).tanh()), cache
