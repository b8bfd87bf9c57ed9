"""What a CommunicationModule refuses: settings that do not go together, and hypotheses that it cannot take."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from vcc_lightning._utils.checks import require_finite
from vcc_lightning._utils.distributed import Ranks
from vcc_lightning._utils.resources import require_memory
from vcc_lightning.agents.additive import BeamTeacher
from vcc_lightning.agents.base import DEFAULT_VARIANCE_FLOOR, eval_mode, trainable_parameters
from vcc_lightning.agents.likelihoods import ContrastiveLikelihood, GaussianLikelihood, Likelihood, named_likelihood
from vcc_lightning.channels.base import Channel
from vcc_lightning.classical.gaussians import is_round
from vcc_lightning.datamodules.hypotheses import HypothesisDataModule, HypothesisSource, extremes_of
from vcc_lightning.datamodules.loaders import Shapes, rows_of
from vcc_lightning.errors import InputError, require_at_most, require_distinct
from vcc_lightning.storage.descriptions import make_instance, to_plain
from vcc_lightning.tables.attributes import MOST_VALUES
from vcc_lightning.tables.cells import as_label

if TYPE_CHECKING:
    from vcc_lightning.modules.communication import CommunicationModule

_SUPPORT_ROWS = 10_000


def checked_likelihood(given: Any, covariance: Any, candidates: int | None) -> Likelihood:
    """The likelihood for the module's arguments `likelihood`, `covariance` and `candidates`."""
    GaussianLikelihood(covariance)
    is_named = isinstance(given, str) and "." not in given
    likelihood = (
        named_likelihood(given, covariance, candidates) if is_named else make_instance(given, Likelihood, "likelihood")
    )
    if given != "gaussian" and covariance != "diagonal":
        raise InputError(f"model.covariance is for a Gaussian, and model.likelihood is {likelihood.name}")
    if given != "contrastive" and candidates is not None:
        raise InputError(
            f"model.candidates is for the likelihood contrastive, and model.likelihood is {likelihood.name}"
        )
    return likelihood


def checked_shape(shape: Any, name: str) -> tuple[int, ...]:
    if min(shape, default=0) < 1:
        raise InputError(f"model.{name} must be like [D] or [C, H, W]; got {shape}")
    return tuple(map(int, shape))


def declared_values(given: Any, likelihood: Likelihood) -> list[list[str]] | None:
    """Each attribute's labels, from the module's argument `attribute_values`."""
    if given is None:
        return None
    if likelihood.takes_attributes is False:
        raise InputError(f"model.attribute_values is for attributes, and model.likelihood is {likelihood.name}")
    values = []
    for at, own in enumerate(to_plain(given, "model.attribute_values")):
        name = f"model.attribute_values[{at}]"
        if not isinstance(own, int | list) or (count := own if isinstance(own, int) else len(own)) < 1:
            raise InputError(f"{name} must be the number of that attribute's values, or a list of them; got {own!r}")
        require_at_most(f"the number of values in {name}", count, MOST_VALUES)
        values.append([as_label(value) for value in (range(own) if isinstance(own, int) else own)])
        require_distinct(name, values[-1])
    return values


def values_in(source: HypothesisSource, likelihood: Likelihood) -> list[list[str]] | None:
    """Each attribute's values, if the hypotheses are attributes. Unless `source` has labels, they count from 0."""
    if source.attribute_values or not likelihood.takes_attributes:
        return source.attribute_values
    rows, highest = source.sample(10**6, "values")[:, : source.dimension], source.highest_values()
    if len(source.shape) > 1 or (rows % 1).any() or rows.min() < 0 or highest.max() >= MOST_VALUES:
        raise InputError(
            f"model.likelihood categorical needs a table, or batches [N, A] of whole numbers below {MOST_VALUES:,}"
        )
    return [[str(value) for value in range(int(own) + 1)] for own in highest]


def shapes_of(channel: Channel) -> Shapes:
    """The shape of each part of a row that a batch for `channel` has, or for the datum may have."""
    distractors = channel.likelihood.distractors
    shapes = {"hypothesis": channel.shape, "datum": (channel.size if channel.is_continuous else channel.length or 1,)}
    shapes |= {"observation": channel.observation_shape} if channel.observation_shape else {}
    return shapes | ({"distractors": (distractors, *channel.shape)} if distractors else {})


def use_distractors(module: "CommunicationModule") -> None:
    """Let the game take the distractors that the source's rows bring, if they bring any."""
    count, likelihood, candidates = module.source.distractors, module.likelihood, module.hparams["candidates"]
    if isinstance(likelihood, ContrastiveLikelihood):
        if count and candidates not in (None, count + 1):
            raise InputError(f"model.candidates is {candidates}, but a batch has the target and {count} distractors")
        likelihood.use_distractors(count)
    elif count:
        raise InputError(
            f"a batch has distractors, which are for the likelihood contrastive, and not {likelihood.name}"
        )


def batch_rows(module: "CommunicationModule", batch: Any) -> Tensor:
    """A loader's `batch` as rows, on the module's device."""
    rows = rows_of(batch, shapes_of(module.channel))[0]
    # The built-in DataModules have checked their rows, and to look at a training batch on a GPU is to wait for it.
    if not module.trainer.training or (rows.is_cpu and not isinstance(module.source, HypothesisDataModule)):
        checked_rows(rows, module.channel)
    return rows.to(module.device)


def checked_rows(rows: Tensor, channel: Channel) -> Tensor:
    """A batch of `rows` [N, D], if the learner's likelihood can take their values."""
    require_finite(rows, "batch")
    hypotheses, counts = rows.detach()[:, : channel.dimension], channel.likelihood.value_counts
    if (data := channel.given_data(rows)) is not None:
        if (
            not channel.is_continuous
            and (
                rows[:, channel.dimension * (1 + channel.likelihood.distractors) :][:, : channel.length or 1] % 1
            ).any()
        ):
            raise InputError("a given datum must be whole numbers")
        channel.checked_data(data)
    if len(rows) and not channel.likelihood.is_standardised:
        channel.likelihood.require_range(*extremes_of(hypotheses))
    if counts:
        is_unknown = (hypotheses % 1 != 0) | (hypotheses < 0) | (hypotheses >= torch.tensor(counts).to(hypotheses))
        for row, at in is_unknown.cpu().nonzero()[:1].tolist():
            raise InputError(
                f"batch[{row}, {at}] is {hypotheses[row, at]:g}, but that attribute runs from 0 to {counts[at] - 1}. "
                "To train on values that the first batches lack, declare them in model.attribute_values"
            )
    return rows


def require_batch_fits(channel: Channel, rows: int, name: str) -> None:
    """Refuse a batch of so many `rows` that cannot fit in the CPU's memory. `name` is the setting to lower."""
    needed = 4 * rows * channel.entries_per_hypothesis(channel.training_draws)
    if channel.anchor.is_cpu:
        require_memory(needed, f"a batch of {rows:,} hypotheses", f"lower {name}, or the model's size")


def require_trainable(module: "CommunicationModule") -> None:
    """Refuse agents and hypotheses on which training cannot give an answer."""
    source, channel, epsilon, ranks = module.source, module.channel, module.epsilon, module.ranks
    if module.trainer.strategy.root_device.type == "cpu":
        # A GPU's own allocator gives a clear error.
        is_own = isinstance(source, HypothesisDataModule)
        require_batch_fits(
            channel,
            source.rows_per_step // ranks.world_size,
            "data.batch_size" if is_own else "the loader's batch_size",
        )
    if not trainable_parameters(module):
        raise InputError("both agents are frozen, so there are no parameters to train")
    if source.datum_shape:
        if isinstance(channel.teacher, BeamTeacher):
            raise InputError("a BeamTeacher has no parameters, so it cannot learn given data")
        if source.datum_shape != (wanted := shapes_of(channel)["datum"]):
            raise InputError(f"each given datum has {source.datum_shape[0]} numbers, and the channel takes {wanted[0]}")
        checked_rows(source.sample(10**6, "given"), channel)
    likelihood = channel.likelihood
    likelihood.require_range(*source.extremes)
    is_floored = getattr(channel.learner, "variance_floor", 0) > DEFAULT_VARIANCE_FLOOR or is_round(likelihood.family)
    # In a table for symbols, a constant column is more likely a mistake than a border of an image.
    may_be_constant = likelihood.name == "squared_error" or (
        is_floored and (channel.is_continuous or len(source.shape) > 1)
    )
    must_vary = isinstance(likelihood, GaussianLikelihood) and not may_be_constant
    source.require_trainable(channel.size if channel.has_best_response else 2, must_vary=must_vary)
    _require_support(channel, source)
    channel.require_trainable(lambda count: source.sample(count, "rank"), epsilon)
    if likelihood.candidates > 1:
        _require_whole_games(source, likelihood.candidates, ranks)


@torch.no_grad()
def _require_support(channel: Channel, source: HypothesisSource) -> None:
    """Refuse hypotheses to which a user's own likelihood can give no probability."""
    if type(channel.likelihood).__module__.startswith("vcc_lightning.") or channel.likelihood.is_standardised:
        return
    with eval_mode(channel):
        belief, rows = channel.belief(channel.some_data()), source.sample(_SUPPORT_ROWS, "support")
    # torch.compile turns the default check off for the whole process, so only the user's own choice counts.
    is_checked = vars(belief).get("_validate_args", True)
    if is_checked and not belief.support.check(channel.standardized(rows)).all():  # type: ignore[union-attr]
        raise InputError(
            f"model.likelihood {channel.likelihood.name} cannot take these hypotheses: its support is {belief.support}"
        )


def _require_whole_games(source: HypothesisSource, candidates: int, ranks: Ranks) -> None:
    is_shared = isinstance(source, HypothesisDataModule) and ranks.world_size > 1
    counts = {
        "the training data have {:,} rows": len(getattr(source.marginal, "rows", range(candidates))),
        "a batch has {:,} rows" + (" for each process" * is_shared): source.batch_size
        // (ranks.world_size if is_shared else 1),
        f"there are {{:,}} {source.scored_on}": len(source.scoring_points),
    }
    for place, count in counts.items():
        if count < candidates:
            raise InputError(
                f"{place.format(count)}, which is too few for one game of model.candidates, {candidates:,}"
            )
