"""Teaching over rounds: sequential cooperative inference (Wang, Wang and Shafto, ICML 2020), and Bayes' rule.

Shapes use E episodes and R rounds. Beliefs are held as logs, since they underflow within a few hundred rounds.
"""

import logging
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from vcc_lightning._utils.resources import require_memory
from vcc_lightning._utils.seeding import seeded_generator
from vcc_lightning.errors import InputError, format_labels, require_positive
from vcc_lightning.exact.best_response import TeacherProblem
from vcc_lightning.exact.conversion import Converter, as_choice, as_whole_number
from vcc_lightning.exact.diagnostics import warn_if_unconverged
from vcc_lightning.exact.gradients import needs_grad
from vcc_lightning.exact.layout import Layout, neginf_to_zero
from vcc_lightning.exact.problem import SolverInput, mask_logs, safe_log
from vcc_lightning.exact.results import Teaching, Weights
from vcc_lightning.exact.scaling import FULL_PRECISION, TOLERANCE, sinkhorn_iterations
from vcc_lightning.exact.zeros import blocks_of

_ROUNDS = 20
# In nats: a lexicon of this range can be scaled without logs.
_LINEAR_RANGE = 100.0
# Entries of the episodes' scaled lexicons that are in memory at once.
_CHUNK = 4_000_000
_log = logging.getLogger(__name__)


def teach(
    lexicon: Weights,
    *,
    target: Hashable,
    rounds: int | None = None,
    agents: Literal["cooperative", "literal"] = "cooperative",
    hypothesis_prior: Weights | None = None,
    episodes: int = 1000,
    seed: int = 0,
    shown: Sequence[Hashable] | None = None,
) -> Teaching:
    """In each round the teacher draws d ~ q(d|target), and the learner's belief b(h) becomes ∝ b(h) q(d|h).

    Args:
        lexicon: Weights [K, N], with data in rows and hypotheses in columns.
        target: The hypothesis to teach: its label in a DataFrame, and otherwise its position.
        rounds: The number of rounds. By default 20, or the length of `shown`.
        agents: For "cooperative" agents, q is the limit of `solve` with the belief as ν. For "literal" ones it is the
            lexicon with its columns normalised.
        hypothesis_prior: Weights for the first belief, [N]. Uniform by default.
        episodes: How many times the rounds are played.
        seed: The teacher's draws depend on it alone.
        shown: Data to show in place of the teacher's draws, as labels or positions. There is then one episode.

    Returns:
        The beliefs after each round, and the rate at which they come to settle on the target.

    Examples:
        >>> lesson = vcc.teach([[0.9, 0.1], [0.1, 0.9]], target=0, shown=[0, 0])
        >>> lesson.mean_belief.round(3).tolist(), round(lesson.rate, 3)
        ([0.5, 0.9, 0.997], 1.516)
    """
    is_cooperative = as_choice("agents", agents, ("cooperative", "literal")) == "cooperative"
    require_positive("episodes", as_whole_number("episodes", episodes))
    generator = seeded_generator(as_whole_number("seed", seed), "teach")
    problem = SolverInput.of("lexicon", lexicon, {"hypothesis_prior": hypothesis_prior}, {})
    converter = problem.converter
    if converter.batch:
        raise InputError(f"teach takes one lexicon and one prior; got a batch of the shape {converter.batch}")
    log_lexicon = Layout(converter.shape).columns.normalise(problem.layout.unpack(problem.logs, -torch.inf))[0]
    column = _position("target", target, converter.hypotheses, "hypotheses")
    log_belief = _first_belief(problem, log_lexicon, column)
    script = None if shown is None else _script(shown, rounds, converter, log_lexicon[0, :, column])
    episodes = episodes if script is None else 1
    rounds = len(script) if script is not None else _ROUNDS if rounds is None else as_whole_number("rounds", rounds)
    require_memory(24 * episodes * (rounds + 1) * log_belief.shape[1], "the beliefs", "ask for fewer episodes")

    def choose(log_column: Tensor) -> Tensor:
        if script is not None:
            return torch.tensor([script[len(data)]], device=log_column.device)
        cumulative = log_column.detach().exp().cumsum(1)
        uniform = torch.rand(len(cumulative), 1, generator=generator, dtype=torch.float64, device="cpu")
        return (cumulative <= uniform.to(cumulative) * cumulative[:, -1:]).sum(1)

    history, residual = [log_belief.expand(episodes, -1)], log_belief.new_zeros(1)
    data: list[Tensor] = []
    for completed in range(rounds):
        _log.debug("round %d of %d", completed + 1, rounds)
        parts = history[-1].split(max(1, _CHUNK // log_lexicon.numel()))
        played = [_round(log_lexicon, part, column, choose, is_cooperative) for part in parts]
        datum, log_joint, errors = (torch.cat(pieces) for pieces in zip(*played, strict=True))
        if script is not None and bool(log_joint.isneginf().all()):
            raise InputError(
                f"shown[{completed}] is impossible: after the data before it, the learner believes in no hypothesis "
                f"for which the teacher would show {converter.data[script[completed]]!r}"
            )
        data.append(datum)
        history.append(log_joint.log_softmax(1))
        residual = torch.maximum(residual, errors.max())
    warn_if_unconverged(converter, residual, "the scaling of a round")
    converter.warn()
    log_beliefs = torch.stack(history, 1)
    beliefs = log_beliefs.exp()
    return Teaching(
        beliefs=converter.to_array(beliefs[None]),
        log_beliefs=converter.to_array(log_beliefs[None]),
        mean_belief=converter.to_array(beliefs[None, ..., column].mean(1)),
        shown=converter.to_array((torch.stack(data, 1) if data else beliefs.new_zeros(episodes, 0).long())[None]),
        rate=converter.to_scalar(_rate(log_lexicon[0], log_belief[0], column, is_cooperative)[None]),
        converged=bool(residual <= TOLERANCE),
    )


def _position(name: str, label: Any, labels: Sequence[Any], kind: str) -> int:
    label = label.tolist() if hasattr(label, "tolist") else label
    if label not in labels:
        raise InputError(f"{name} is {label!r}, but the {kind} are {format_labels(list(labels))}")
    return labels.index(label)


def _first_belief(problem: SolverInput, log_lexicon: Tensor, target: int) -> Tensor:
    """The log-prior [1, N], without the hypotheses that no datum describes."""
    converter, log_prior = problem.converter, safe_log(problem.vectors["hypothesis_prior"])
    undescribed = log_lexicon.isneginf().all(1)
    for is_wrong, cause in ((undescribed, "no datum describes it"), (log_prior.isneginf(), "its prior is 0")):
        if bool(is_wrong[0, target]):
            raise InputError(f"the target {converter.hypotheses[target]!r} cannot be taught, since {cause}")
    names = format_labels([converter.hypotheses[position] for position in undescribed[0].nonzero()[:, 0].tolist()])
    converter.add_warning(undescribed.any(1), f"no datum describes {names}: the prior is renormalised over the rest")
    return mask_logs(log_prior, undescribed).log_softmax(1)


def _script(shown: Any, rounds: int | None, converter: Converter, log_column: Tensor) -> list[int]:
    """The positions of the `shown` data. Each must be true of the target, whose column is `log_column` [K]."""
    if isinstance(shown, str) or not hasattr(shown, "__len__"):
        raise InputError(f"shown must be a list of data; got {shown!r}")
    if rounds is not None and rounds != len(shown):
        raise InputError(f"rounds is {rounds}, but shown has {len(shown)} data: leave rounds out")
    script = [_position(f"shown[{at}]", label, converter.data, "data") for at, label in enumerate(shown)]
    is_false = log_column.isneginf().tolist()
    for at, datum in enumerate(script):
        if is_false[datum]:
            raise InputError(f"shown[{at}] is impossible: the datum {converter.data[datum]!r} is false of the target")
    return script


def _round(
    log_lexicon: Tensor, log_belief: Tensor, target: int, choose: Callable[[Tensor], Tensor], is_cooperative: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """From `log_belief` [E, N]: the datum that is shown [E], log b(h) q(d|h) for it [E, N], and the residual [E]."""
    log_teacher, residual = log_lexicon.expand(len(log_belief), -1, -1), log_belief.new_zeros(len(log_belief))
    if is_cooperative:
        log_teacher, residual = _cooperative_teacher(log_lexicon, log_belief)
    datum = choose(log_teacher[..., target])
    return datum, log_belief + log_teacher[torch.arange(len(datum), device=datum.device), datum], residual


def _cooperative_teacher(log_lexicon: Tensor, log_belief: Tensor) -> tuple[Tensor, Tensor]:
    """log q(d|h) [E, K, N] of the lexicon [1, K, N] scaled to a uniform μ and to each belief, and the residual [E]."""
    if needs_grad(log_lexicon, log_belief) or not float(log_lexicon.min()) > -_LINEAR_RANGE:
        return _scale_in_logs(log_lexicon, log_belief)
    layout, kernel = Layout((log_lexicon.shape[1], log_lexicon.shape[2])), log_lexicon.exp()
    # A belief that underflows has no say in the scaling.
    belief, uniform = log_belief.clamp_min(-2 * _LINEAR_RANGE).exp(), kernel.new_ones(len(log_belief), layout.shape[0])
    start = uniform / (belief @ kernel[0].T)
    factors, residual, _ = sinkhorn_iterations(layout, kernel, start, uniform, belief, None, 10 * FULL_PRECISION)
    log_teacher = (log_lexicon + factors.log().unsqueeze(2)).sub_((factors @ kernel[0]).log_().unsqueeze(1))
    if bool((slow := ~(residual <= 10 * FULL_PRECISION)).any()):
        log_teacher[slow], residual[slow] = _scale_in_logs(log_lexicon, log_belief[slow])
    return log_teacher, residual


def _scale_in_logs(log_lexicon: Tensor, log_belief: Tensor) -> tuple[Tensor, Tensor]:
    """`_cooperative_teacher` for any lexicon. As in `solve`, data that fit no hypothesis in play are left out."""
    layout = Layout((log_lexicon.shape[1], log_lexicon.shape[2]))
    logs = torch.where(log_belief.isneginf().unsqueeze(1), -torch.inf, log_lexicon)
    idle = layout.rows.max(logs.detach()).isneginf()
    log_data_prior = logs.new_zeros(idle.shape).masked_fill(idle, -torch.inf).log_softmax(1)
    ones = torch.ones_like(log_data_prior[:, :1])
    blocks = blocks_of(layout, logs, log_data_prior, log_belief)
    found = TeacherProblem(layout, log_data_prior, log_belief, ones, 0 * ones, blocks).solve(logs, 0 * ones)
    return found.log_teacher, found.residual


def _rate(log_columns: Tensor, log_belief: Tensor, target: int, is_cooperative: bool) -> Tensor:
    """The least KL from the target's column of `log_columns` [K, N] to that of a rival with some belief."""
    true = log_columns[:, target].isfinite()
    is_out = log_belief.isneginf() | log_columns[true].isneginf().any(0)
    logs = neginf_to_zero(log_columns[true])
    if is_cooperative:
        # A rival that has a datum of its own would be taught with that alone, so any other datum rules it out.
        is_out = is_out | log_columns[~true].isfinite().any(0)
        logs = (logs - logs[:, [target]]).log_softmax(0)
    is_out[target] = True
    divergences = (logs[:, [target]].exp() * (logs[:, [target]] - logs)).sum(0)
    return divergences.clamp_min(0).masked_fill(is_out, math.inf).min()
