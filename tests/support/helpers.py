import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from vcc_lightning import GaussianMixture
from vcc_lightning.callbacks import figures, plans
from vcc_lightning.classical.em import GaussianProblem
from vcc_lightning.objective import Objective
from vcc_lightning.runs.configs import read_config

SMALL = {"vocabulary_size": 3, "teacher": {"width": 16}, "learner": {"width": 16}}
SMALL_FLAGS = "--model.vocabulary_size 3 --model.teacher.width 16 --model.learner.width 16"
SUPPORT = Path(__file__).parent
STORED = SUPPORT.parent / "stored"
COVARIANCES = ["diagonal", "full", "tied", "spherical"]


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=generator(seed), dtype=torch.float64)


def paper_mixture(components):
    return GaussianMixture(**read_config(f"gaussian{components}")["data"]["marginal"]["init_args"])


def gaussian_problem(size, covariance, *, epsilon=1.0, delta=0.0, learn=False):
    uniform = torch.full((size,), -math.log(size), dtype=torch.float64)
    return GaussianProblem(Objective(epsilon, delta), uniform, learn, covariance, 1e-6)


def cases(name):
    return json.loads((SUPPORT.parent / "cases" / f"{name}.json").read_text())


def l1(one, other):
    return np.abs(np.asarray(one) - np.asarray(other)).sum()


def random_game(seed, data, hypotheses, zeros=0.0):
    """A lexicon of generic weights with no empty row or column, and uneven priors."""
    rng = np.random.default_rng(seed)
    kept = rng.random((data, hypotheses)) >= zeros
    kept[np.arange(data), rng.integers(hypotheses, size=data)] = True
    kept[rng.integers(data, size=hypotheses), np.arange(hypotheses)] = True
    priors = {"data_prior": rng.dirichlet(np.full(data, 3)), "hypothesis_prior": rng.dirichlet(np.full(hypotheses, 3))}
    return rng.lognormal(size=kept.shape) * kept, priors


def plain_alternation(lexicon, rounds, data_prior, hypothesis_prior, epsilon=1.0, delta=0.0):
    """Both plans, from the formulas as they are written, with the damped fixed point for u."""
    teacher, mu, nu = lexicon / lexicon.sum(0), data_prior[:, None], hypothesis_prior
    u = np.ones_like(mu)
    for _ in range(rounds):
        learner = teacher * nu / (teacher * nu).sum(1, keepdims=True)
        for _ in range(150 if delta else 1):
            teacher = mu * u * learner ** (1 / epsilon)
            teacher /= teacher.sum(0)
            u = (u * mu / (teacher * nu).sum(1, keepdims=True)) ** (delta / (delta + epsilon))
    return teacher * nu, learner * mu


def plans_of(folder):
    """The teacher's and the learner's, as a run on a lexicon wrote them."""
    files = (folder / f"{role}_plan.csv" for role in ("teacher", "learner"))
    return [pd.read_csv(file, index_col=0).to_numpy() for file in files]


def members_of(folder):
    return pd.read_csv(Path(folder) / "members.csv", index_col="member")


def checkpoint_of(folder):
    return torch.load(Path(folder) / "checkpoints/last.ckpt", weights_only=True)


def summary_of(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def files_in(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def curve(folder, tag):
    """The values in TensorBoard, by step."""
    return {event.step: event.value for event in EventAccumulator(str(folder)).Reload().Scalars(tag)}


def largest_difference(folder, other):
    """Between two runs, over all their weights and all the metrics of their summaries."""
    numbers = []
    for run in (folder, other):
        weights = [value for name, value in checkpoint_of(run)["state_dict"].items() if _is_weight(name)]
        metrics = [value for value in summary_of(run).values() if isinstance(value, float)]
        numbers.append(np.concatenate([metrics, *(weight.double().flatten().cpu() for weight in weights)]))
    return np.abs(numbers[0] - numbers[1]).max()


def _is_weight(name):
    return name.startswith(("channel.", "ensemble.teacher.", "ensemble.learner."))


def skip_figures(replace=setattr):
    """Drawing takes most of a short run's time."""
    for module in (figures, plans):
        replace(module, "record_figure", lambda *_: None)


def signal_at(step, name="SIGTERM", rank=0):
    """The flag that has a rank send itself a signal during that step."""
    callback = {"class_path": "own_classes.SignalAt", "init_args": {"step": step, "name": name, "rank": rank}}
    return f"--trainer.callbacks '{json.dumps([callback])}'"
