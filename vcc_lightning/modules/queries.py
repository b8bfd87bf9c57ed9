"""Asking trained agents: `teach` and `infer` on what users pass, and the best response to the trained learner."""

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution

from vcc_lightning._utils.checks import require_batch, require_indices
from vcc_lightning.agents.base import differentiable_rnns, eval_mode
from vcc_lightning.agents.likelihoods import ContrastiveLikelihood
from vcc_lightning.channels.base import Channel
from vcc_lightning.datamodules.hypotheses import HypothesisSource
from vcc_lightning.errors import InputError, ResultWarning, format_labels
from vcc_lightning.exact.best_response import SampledTeacher, sampled_best_teacher
from vcc_lightning.exact.conversion import require_unmasked
from vcc_lightning.modules.checks import checked_rows, require_batch_fits
from vcc_lightning.tables.attributes import encode
from vcc_lightning.tables.cells import as_label
from vcc_lightning.tables.images import Hypotheses, row_batches
from vcc_lightning.tables.reading import spelling_in

if TYPE_CHECKING:
    from vcc_lightning.modules.communication import CommunicationModule

_APART = 0.1  # in total variation
_POTENTIAL_ENTRIES = 200_000


def teach(module: "CommunicationModule", hypotheses: Any, *, exact: bool) -> Distribution:
    channel, rows = module.channel, given_rows(module, hypotheses, for_teacher=True)
    if exact:
        return Categorical(probs=best_response(module, rows))
    require_batch_fits(channel, len(rows), "the number of hypotheses in one call")
    with eval_mode(channel), differentiable_rnns(channel), torch.set_grad_enabled(rows.requires_grad):
        choice: Any = channel.teach(rows)
    is_checked = module.plan and has_best_response(module) and not rows.requires_grad
    if is_checked and (finding := disagreement(choice.probs.cpu(), best_response(module, rows))):
        warnings.warn(f"{finding}. exact=True gives the best response", ResultWarning, stacklevel=3)
    return choice


@torch.no_grad()
def infer(module: "CommunicationModule", data: Any, candidates: Any) -> Distribution:
    module.require_built()
    channel, likelihood = module.channel, module.likelihood
    if isinstance(likelihood, ContrastiveLikelihood) == (candidates is None):
        raise InputError("infer takes candidates under the likelihood contrastive alone, and needs them there")
    heard = heard_data(module, data)
    with eval_mode(channel):
        if not isinstance(likelihood, ContrastiveLikelihood):
            return channel.infer(heard)
        rows = channel.standardized(given_rows(module, candidates, for_teacher=False))
        return Categorical(logits=likelihood.scores(channel.learner, heard, rows))


def heard_data(module: "CommunicationModule", given: Any) -> Tensor:
    """The data that a user passed to `infer` or `decode`, checked, and on the agents' device."""
    module.require_built()
    heard, anchor = module.channel.checked_data(as_tensor(given, "data")), module.channel.anchor
    return heard.to(anchor if heard.is_floating_point() else anchor.device)


def given_rows(module: "CommunicationModule", given: Any, *, for_teacher: bool) -> Tensor:
    """The hypotheses that a user passed to `teach`, or as candidates to `infer`, as checked rows [N, D]."""
    module.require_built()
    channel = module.channel
    if for_teacher and channel.observation_shape:
        rows = as_points(given, channel.observation_shape, None)
    elif module.attribute_values:
        rows = as_attributes(given, module.attribute_values, module.coordinates)
    else:
        rows = checked_rows(as_points(given, channel.shape, module.coordinates), channel)
    return rows.to(module.device)


def has_best_response(module: "CommunicationModule") -> bool:
    """Whether the best teacher is known. With δ > 0 it depends on ν, through potentials for this very ε and δ."""
    is_solved = not module.delta or (module.potentials or {}).get("objective") == module.objective.as_dict()
    return module.channel.has_best_response and is_solved


def solved_potentials(module: "CommunicationModule", source: HypothesisSource) -> dict[str, Any] | None:
    """The best response's potentials for the learner as it is now, on a sample of ν. None if δ = 0, or on failure."""
    channel, objective = module.channel, module.objective.as_dict()
    if not (module.delta and channel.has_best_response):
        return None
    cost = learner_cost(channel, source.sample(max(_POTENTIAL_ENTRIES // channel.size, 2_000), "potentials"))
    found = cost.isfinite().all().item() and sampled_best_teacher(
        cost, log_prior_of(channel), epsilon=module.epsilon, delta=module.delta
    )
    return (
        {"objective": objective, "potentials": found.potentials, "epsilon": found.epsilon}
        if isinstance(found, SampledTeacher) and found.converged
        else None
    )


def best_response(module: "CommunicationModule", hypotheses: Hypotheses) -> Tensor:
    """q(d|h) [N, K] of the best teacher for the trained learner, in float64 on the CPU."""
    if not module.channel.has_best_response:
        raise InputError(
            "the exact best response is only for data that are single symbols, without observations or candidates"
        )
    if not has_best_response(module):
        raise InputError("with delta > 0 the best response needs the training data: fit at this epsilon and delta")
    log_prior = log_prior_of(module.channel)
    solved = (module.delta and module.potentials) or {
        "potentials": torch.zeros_like(log_prior),
        "epsilon": module.epsilon,
    }
    teacher = SampledTeacher(solved["potentials"].cpu(), log_prior, solved["epsilon"], True)
    return teacher.log_teacher(learner_cost(module.channel, hypotheses)).exp().T


@torch.no_grad()
def learner_cost(channel: Channel, hypotheses: Hypotheses) -> Tensor:
    """-log p(h|d) [K, N] for every datum, in float64 on the CPU."""
    device = channel.standardizer.centre.device
    with eval_mode(channel):
        parts = (part for batch in row_batches(hypotheses) for part in channel.in_parts(batch.to(device)))
        return -torch.cat([channel.log_learner(part).cpu() for part in parts], 1).double()


def log_prior_of(channel: Channel) -> Tensor:
    """log μ [K], in float64 on the CPU."""
    return channel.log_data_prior.detach().cpu().double().log_softmax(0)


def as_points(hypotheses: Any, shape: tuple[int, ...], coordinates: list[str] | None) -> Tensor:
    """`hypotheses` of that `shape` as finite rows [N, D]. A DataFrame's columns are matched to `coordinates`."""
    if isinstance(hypotheses, pd.DataFrame) and coordinates:
        hypotheses = _columns_of(hypotheses, coordinates).to_numpy(na_value=np.nan)
    points = as_tensor(hypotheses, "hypotheses", np.float64)
    return require_batch(points, "hypotheses", shape).flatten(1)


def as_attributes(hypotheses: Any, values: list[list[str]], coordinates: list[str] | None) -> Tensor:
    """The positions [N, A] among their attributes' `values` of `hypotheses`, which are labels."""
    if isinstance(hypotheses, pd.DataFrame):
        labels = _columns_of(hypotheses, coordinates) if coordinates else hypotheses
    else:
        cells = np.array(hypotheses.tolist() if isinstance(hypotheses, Tensor) else hypotheses, dtype=object)
        labels = pd.DataFrame(cells.reshape(-1, 1) if len(values) == 1 else np.atleast_2d(cells))
    return torch.from_numpy(encode(labels.map(as_label), values, lambda row, name: f"hypotheses[{row}, {name!r}]"))


def _columns_of(hypotheses: pd.DataFrame, coordinates: list[str]) -> pd.DataFrame:
    hypotheses = hypotheses.rename(columns=str)
    coordinates = [spelling_in(hypotheses.columns, name) for name in coordinates]
    if missing := [name for name in coordinates if name not in hypotheses]:
        raise InputError(f"hypotheses has no column {missing[0]!r}")
    return hypotheses[coordinates]


def conditional_of(contexts: Any, name: str, labels: list[str], log_table: Tensor) -> Categorical:
    """A Categorical over the rows of `log_table` that `contexts` name, by index or by label."""
    asked = [] if isinstance(contexts, Tensor) else np.ravel(np.array(contexts, dtype=object)).tolist()
    if asked and all(isinstance(label, str) for label in asked):
        positions = {label: position for position, label in enumerate(labels)}
        if unknown := [label for label in asked if label not in positions]:
            raise InputError(
                f"{name} has the unknown label {format_labels(unknown)}; the labels are {format_labels(labels)}"
            )
        contexts = [positions[label] for label in asked]
    indices = require_indices(as_tensor(contexts, name), name, len(labels)).cpu()
    logits = log_table[indices]
    if idle := indices[logits.isneginf().all(1)].tolist():
        raise InputError(f"{labels[idle[0]]!r} was left out of the run's {name}: it has no link or no prior")
    return Categorical(logits=logits)


def disagreement(network: Tensor, exact: Tensor) -> str | None:
    """In words, the rows on which two teachers [N, K] give some data probabilities more than 0.1 apart."""
    rows = ((network.double() - exact).abs().sum(1) / 2 > _APART).nonzero()[:, 0].tolist()
    if not rows:
        return None
    return (
        f"The network is more than {_APART} from the best response to its learner on {len(rows):,} of {len(exact):,} "
        f"hypotheses (counted from 0: {format_labels(rows)})"
    )


def as_tensor(values: Any, name: str, dtype: type | None = None) -> Tensor:
    require_unmasked(name, values)
    try:
        return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, dtype=dtype))
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from error
