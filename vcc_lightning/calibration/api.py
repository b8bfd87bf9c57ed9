"""`vcc.calibrate`: fit each model and each baseline to the same choices and the same bootstrap samples."""

import logging
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import product
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch

from vcc_lightning.calibration.counts import ChoiceCounts
from vcc_lightning.calibration.estimates import (
    Estimate,
    choice_warnings,
    estimate_warnings,
    model_name,
)
from vcc_lightning.calibration.fitting import FittedModel, ModelFitter
from vcc_lightning.calibration.groups import compare_with_shared
from vcc_lightning.calibration.parameters import CONTEXT_COLUMNS, LIMIT, Depth, context_parameters, parameters_of
from vcc_lightning.calibration.significance import FEWEST_RESAMPLES
from vcc_lightning.errors import InputError, ResultWarning, format_labels, require_distinct
from vcc_lightning.exact.conversion import as_choice, as_whole_number
from vcc_lightning.exact.speech_acts import PRIOR_PLACES
from vcc_lightning.tables.choices import read_choices
from vcc_lightning.tables.games import ReferenceGame, read_games
from vcc_lightning.tables.long_tables import column_name

_log = logging.getLogger(__name__)
# Each one is scored at every point of a grid, which can have 13,000.
_MOST_SAMPLES = 20_000
TableOrPath: TypeAlias = pd.DataFrame | dict[str, Any] | str | os.PathLike[str]


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """The result of `calibrate`.

    Attributes:
        models: A row for each model, with the lowest AIC first. It has `depth` and `prior_at`; four columns for each
            parameter, such as `alpha`, `alpha_low`, `alpha_high` and `alpha_status`; and `log_likelihood`,
            `parameters`, `aic`, `bic` and `converged`. With `folds` it also has `held_out_log_likelihood`.
        baselines: The same for chance and the literal listener, with a `name` in place of `depth` and `prior_at`.
        predictions: A row for each model and each option of each question. It has `depth`, `prior_at`, `game`,
            `role`, `datum`, `hypothesis`, `count`, `left_out`, `observed` and `predicted`. `observed` is a share of
            the question's choices that were not left out, and is NaN if there are none.
        profiles: The best `log_likelihood` of each model, with one `parameter` held at a `value`.
        choices: The number of choices that were fitted.
        left_out: The number of choices that `leave_out_false` dropped.
        free: The parameters that were estimated besides α.
        games: The number of games that have choices.
        participants: Their number, or None if they are not named.
        resampled: What the bootstrap resampled, "participants" or "trials".
        inputs: One line for each of the two tables, on how it was read.
        groups: With `by`, a row for each model and group. It has `depth`, `prior_at`, `group`, `choices`, the
            parameters' columns, `log_likelihood`, `shared_log_likelihood` and `converged`.
        comparison: With `by`, a row for each model. It has the `log_likelihood`, `parameters`, `aic` and `bic` of the
            groups' fits together, the same with `shared_` before them, and the `p_value` of the likelihood ratio
            among that many `resamples`.
    """

    models: pd.DataFrame  # a row for each, the lowest AIC first
    baselines: pd.DataFrame  # chance and the literal listener, with a name in place of the depth and prior_at
    predictions: pd.DataFrame  # a row for each model and cell
    profiles: pd.DataFrame  # the best log-likelihood of each model, at many values of each parameter
    choices: float  # how many were fitted
    left_out: float
    free: list[str]
    games: int  # those that have choices
    participants: int | None  # None if they are not named
    resampled: str  # "participants" or "trials"
    inputs: tuple[str, str]
    groups: pd.DataFrame | None = None
    comparison: pd.DataFrame | None = None

    def __repr__(self) -> str:
        shown = ["depth", "prior_at", "alpha", "alpha_status", "log_likelihood", "aic", "bic"]
        return f"Calibration on {self.choices:,.10g} choices\n{self.models[shown]}"


def calibrate(
    games: TableOrPath,
    *,
    choices: TableOrPath,
    depth: int | str | Iterable[int | str] = 1,
    prior_at: str | Iterable[str] = "every",
    free: str | Iterable[str] = (),
    bootstrap: int = 200,
    seed: int = 0,
    by: str | None = None,
    folds: int | None = None,
    leave_out_false: bool = False,
) -> Calibration:
    """Maximise Σ count · log((1 - lapse) p + lapse / options), where p is the speaker or the listener of `rsa`.

    Args:
        games: A DataFrame or a file, with game, datum, hypothesis, weight, and perhaps hypothesis_prior, cost,
            context, context_prior, question and any number of utility_NAME.
        choices: Likewise, with game, role (teacher or learner), datum, hypothesis, and perhaps count and participant.
        depth: One depth or several. "limit" is cooperative inference, at α = 1.
        prior_at: One or several of "every", "pragmatic" and "last". Each pair with a depth is a model.
        free: What to estimate besides α: any of "delta", "cost" (a weight on the costs), "lapse", and
            "utility_NAME" (a weight on that column). "context_prior" and "informativity" free that value of every
            context but the first, which sets the scale. "context_prior_NAME" and "informativity_NAME" free the value
            of one context.
        bootstrap: The number of samples for the 95% intervals, up to 20,000. 0 skips them.
        seed: The samples and the folds depend on it and on the choices alone.
        by: A column of the choices, such as "participant". Each model is then also fitted to each of its groups.
        folds: The number of folds for cross-validation, 2 or more. They split the participants, if those are named.
        leave_out_false: Whether to drop the choices that a zero weight or prior rules out. By default they are kept,
            and "lapse" is free if there are any. Dropping them biases α towards 0.

    Returns:
        The estimates, intervals and predictions of each model, beside the baselines.

    Examples:
        Of 100 listeners who heard "some", 75 took it to mean a part. That is what α = 1 predicts.

        >>> import pandas as pd
        >>> words = {"datum": ["some", "some", "all"], "hypothesis": ["part", "whole", "whole"]}
        >>> games = pd.DataFrame({"game": "cake", **words, "weight": 1})
        >>> choices = games[:2].drop(columns="weight").assign(role="learner", count=[75, 25])
        >>> vcc.calibrate(games, choices=choices).models["alpha"].round(3).tolist()
        [1.0]
    """
    settings = _Settings.of(depth, prior_at, bootstrap, seed, by, folds)
    game_list, games_reading = read_games(games)
    free = _free_parameters(free, game_list)
    if any(depth == LIMIT for depth, _ in settings.models):
        _require_plain(game_list)
    choice_rows, choices_reading = read_choices(choices, game_list, by)
    choice_counts = ChoiceCounts.of(game_list, choice_rows, keep_ruled_out=not leave_out_false)
    frees_lapse = "lapse" not in free and choice_counts.chosen["ruled_out"].any()
    free |= {"lapse"} if frees_lapse else set()
    if choice_counts.chosen.empty or (frees_lapse and choice_counts.chosen["ruled_out"].all()):
        raise InputError(
            "a zero weight or prior rules out every choice: check that the games give true pairs a weight above 0"
        )
    cells = choice_counts.labelled(game_list)
    samples = choice_counts.samples(settings.bootstrap, settings.seed)
    fold_counts = choice_counts.folds(folds, settings.seed) if folds else None
    group_counts = choice_counts.group_counts()
    # The caller's autograd mode and device must not reach the search. A device's context slows every operation.
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with torch.inference_mode(False), on_cpu:
        fitter, fits = ModelFitter(game_list, choice_counts, free, samples, fold_counts), []
        for position, key in enumerate(settings.models, 1):
            _log.debug("model %d of %d (%s)", position, len(settings.models), model_name(*key))
            fits.append(fitter.fit(*key))
        # Models that differ only by rounding stay in the order that they were asked for.
        fits.sort(key=lambda fitted: round(fitted.row["aic"], 6))
        predictions = [fitted.named(cells.assign(predicted=fitter.predict(fitted))) for fitted in fits]
        baselines = fitter.baselines()
        by_group = _by_group(fitter, fits, choice_counts, group_counts, settings) if by else {}
    models = pd.DataFrame([fitted.key | fitted.row for fitted in fits])
    notes = [
        *games_reading.warnings,
        *choices_reading.warnings,
        *choice_warnings(game_list, choice_counts, cells, settings.bootstrap, frees_lapse=frees_lapse),
        *fitter.notes,
        *estimate_warnings(models),
    ]
    if emptied := [label for label in choice_rows.groups if label not in choice_counts.groups]:
        notes.append(f"no choice is left to fit in the groups {format_labels(emptied)}")
    for note in notes:
        warnings.warn(note, ResultWarning, stacklevel=2)
    return Calibration(
        models=models,
        baselines=baselines,
        predictions=pd.concat(predictions, ignore_index=True),
        profiles=pd.concat([fitted.named(fitted.profiles()) for fitted in fits], ignore_index=True),
        choices=float(choice_counts.chosen["count"].sum()),
        left_out=float(cells["count"][cells["left_out"]].sum()),
        free=sorted(free - {"alpha"}),
        games=choice_counts.chosen["game"].nunique(),
        participants=choice_counts.participants,
        resampled="participants" if choice_counts.resamples_participants else "trials",
        inputs=(games_reading.description, choices_reading.description),
        **by_group,
    )


def _by_group(
    fitter: ModelFitter, fits: list[FittedModel], choices: ChoiceCounts, counts: np.ndarray, settings: "_Settings"
) -> dict[str, pd.DataFrame]:
    """The fields `groups` and `comparison`."""
    _log.debug("%d groups", len(choices.groups))
    tables = [(fitted, fitter.fit_each(fitted, choices.groups, counts)) for fitted in fits]
    resamples = max(settings.bootstrap, FEWEST_RESAMPLES)
    comparison = pd.DataFrame([fitted.key | compare_with_shared(fitted.row, table) for fitted, table in tables])
    comparison["p_value"] = [fitter.p_value(fitted, choices, resamples, settings.seed) for fitted in fits]
    return {
        "groups": pd.concat([fitted.named(table) for fitted, table in tables], ignore_index=True),
        "comparison": comparison.assign(resamples=resamples),
    }


def _free_parameters(free: Any, games: Sequence[ReferenceGame]) -> frozenset[str]:
    by_context = context_parameters(games)
    known = [*parameters_of(games), *by_context]
    require_distinct("the table of estimates", [column for name in known for column in Estimate().columns(name)])

    def checked(name: Any) -> str:
        # The table's header was matched in the same way.
        is_utility = isinstance(name, str) and name.lower().startswith("utility")
        return as_choice(
            "free", column_name(name) if is_utility else name, list(dict.fromkeys([*known, *CONTEXT_COLUMNS]))
        )

    names = {"alpha", *_several(() if free is None else free, checked)}
    for column in names.intersection(CONTEXT_COLUMNS):
        own = [name for name, parameter in by_context.items() if parameter.replaces and parameter.replaces[0] == column]
        if column == "context_prior" and len(own) < 2:
            raise InputError("free has context_prior, which needs games with two contexts or more")
        names = names - {column} | set(own[1:] or own)
    return frozenset(names)


def _require_plain(games: Sequence[ReferenceGame]) -> None:
    if names := [game.name for game in games if not game.is_plain]:
        raise InputError(
            f"depth 'limit' takes no contexts, questions or utilities, but the game {names[0]!r} has some: "
            "give a number of levels"
        )


@dataclass(frozen=True)
class _Settings:
    """The checked settings of `calibrate`."""

    models: list[tuple[Depth, str]]  # each one's depth and prior_at
    bootstrap: int
    seed: int

    @staticmethod
    def of(depth: Any, prior_at: Any, bootstrap: Any, seed: Any, by: Any, folds: Any) -> "_Settings":
        depths = _several(depth, _as_depth)
        places = _several(prior_at, lambda each: as_choice("prior_at", each, PRIOR_PLACES))
        if not depths or not places:
            raise InputError(f"{'prior_at' if depths else 'depth'} is empty: give one value or several")
        if by is not None and not isinstance(by, str):
            raise InputError(f"by must be the name of one column; got {by!r}")
        if folds is not None and as_whole_number("folds", folds) < 2:
            raise InputError(f"folds must be 2 or more; got {folds}")
        if as_whole_number("bootstrap", bootstrap) > _MOST_SAMPLES:
            raise InputError(f"bootstrap must be at most {_MOST_SAMPLES:,}; got {bootstrap:,}")
        numbers = int(bootstrap), as_whole_number("seed", seed)
        return _Settings(list(product(depths, places)), *numbers)


def _as_depth(given: Any) -> Depth:
    if isinstance(given, str) and given != LIMIT:
        raise InputError(f"depth must be a whole number, 0 or more, or 'limit'; got {given!r}")
    return LIMIT if isinstance(given, str) else as_whole_number("depth", given)


def _several(given: Any, checked: Callable[[Any], Any]) -> list[Any]:
    """The value or values `given`, as a list of `checked` values without repeats."""
    is_many = isinstance(given, Iterable) and not isinstance(given, str)
    return list(dict.fromkeys(map(checked, given if is_many else [given])))
