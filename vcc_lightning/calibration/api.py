"""`vcc.calibrate`: fit each model and each baseline to the same choices and the same bootstrap samples."""

import logging
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import torch

from vcc_lightning.calibration.counts import ChoiceCounts
from vcc_lightning.calibration.estimates import (
    UNUSED,
    Estimate,
    choice_warnings,
    estimate_warnings,
    model_name,
)
from vcc_lightning.calibration.fitting import Candidate, FittedModel, ModelFitter, game_candidates
from vcc_lightning.calibration.functions import UserFunction
from vcc_lightning.calibration.groups import compare_with_shared
from vcc_lightning.calibration.parameters import CONTEXT_COLUMNS, LIMIT, Depth, context_parameters, parameters_of
from vcc_lightning.calibration.significance import FEWEST_RESAMPLES
from vcc_lightning.errors import InputError, ResultWarning, format_labels, require_distinct
from vcc_lightning.exact.conversion import as_choice, as_whole_number
from vcc_lightning.exact.speech_acts import PRIOR_PLACES
from vcc_lightning.tables.choices import read_choices, read_responses
from vcc_lightning.tables.games import ReferenceGame, read_games
from vcc_lightning.tables.long_tables import column_name

_log = logging.getLogger(__name__)
# Each one is scored at every point of a grid, which can have 13,000.
_MOST_SAMPLES, _SIDES = 20_000, ("conditions", "responses")
TableOrPath: TypeAlias = pd.DataFrame | dict[str, Any] | str | os.PathLike[str]


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """The result of `calibrate`. For a function, the column `model` stands in place of `depth` and `prior_at`.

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
        people: With `random_effects` or `folds`, a row for each model and `participant`. It has the posterior mean and
            95% interval of each parameter that varies, and the person's `held_out_log_likelihood`.
        differences: With `folds`, the held-out `difference` between a `model` and an `other`, with its
            `standard_error`, for every pair.
    """

    models: pd.DataFrame
    baselines: pd.DataFrame
    predictions: pd.DataFrame
    profiles: pd.DataFrame
    choices: float
    left_out: float
    free: list[str]
    games: int
    participants: int | None
    resampled: str
    inputs: tuple[str, ...]
    groups: pd.DataFrame | None = None
    comparison: pd.DataFrame | None = None
    people: pd.DataFrame | None = None
    differences: pd.DataFrame | None = None

    def __repr__(self) -> str:
        shown = ["model", *self.free] if "model" in self.models else ["depth", "prior_at", "alpha", "alpha_status"]
        shown += [*self.models.filter(regex="_sd$"), "log_likelihood", "aic", "bic"]
        return f"Calibration on {self.choices:,.10g} choices\n{self.models[shown]}"

    def people_figure(self) -> Any:
        """A matplotlib Figure of each participant's posterior under the best model, which must have random effects."""
        from vcc_lightning.calibration.figures import groups_figure

        if not self.models.filter(regex="_sd$").iloc[0].notna().any():
            raise InputError("the best model has no random_effects, so there are no posteriors to draw")
        return groups_figure(self)


def calibrate(
    games: TableOrPath | Callable[..., Any] | Mapping[str, Callable[..., Any]],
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
    random_effects: str | Iterable[str] = (),
    parameters: Mapping[str, tuple[float, float]] | None = None,
    conditions: Iterable[Any] | None = None,
    responses: Iterable[Any] | None = None,
) -> Calibration:
    """Fit a model to people's choices by maximum likelihood: `rsa` on a table of games, or your own function.

    Args:
        games: A DataFrame or a file, with game, datum, hypothesis, weight, and perhaps hypothesis_prior, cost,
            context, context_prior, question and any number of utility_NAME. Or a function from `parameters`, each a
            float64 tensor, to log-probabilities [conditions, responses]. A mapping of named functions compares them.
        choices: A DataFrame or a file, with game, role (teacher or learner), datum and hypothesis, or for a function
            with condition and response. It may also have count and participant.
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
        random_effects: One or two parameters that differ between participants. Each then stands for the population's
            median, and `NAME_sd` for the standard deviation of its log, or of itself if it may be negative.
        parameters: For a function, each parameter's range, as in {"alpha": (0, 30)}. There may be up to 30.
        conditions: The labels of the function's rows. By default, `choices` gives their positions.
        responses: The same for the function's columns.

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
    settings, notes = _Settings.of(depth, prior_at, bootstrap, seed, by, folds), list[str]()
    varied = _several(random_effects or (), str)
    is_function = callable(games) or (isinstance(games, Mapping) and games and all(map(callable, games.values())))
    for_games = {"depth": depth != 1, "prior_at": prior_at != "every", "free": free, "leave_out_false": leave_out_false}
    for_functions = {"parameters": parameters, "conditions": conditions is not None, "responses": responses is not None}
    for name in (name for name, is_given in (for_games if is_function else for_functions).items() if is_given):
        raise InputError(f"{name} is for {'a table of games' if is_function else 'a function'}, and not for this model")
    # The caller's autograd mode and device must not reach the search. A device's context slows every operation.
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with torch.inference_mode(False), torch.no_grad(), on_cpu:
        if is_function:
            experiment = _of_functions(games, choices, parameters or {}, [conditions, responses], by, notes)
        else:
            experiment = _of_games(games, choices, free, settings, by, leave_out_false, notes)
        counts, cells, candidates = (
            experiment.counts,
            experiment.counts.labelled(experiment.labels),
            experiment.candidates,
        )
        _require_varied(varied, candidates, counts, by)
        bootstrap = 0 if varied else settings.bootstrap
        fitter = ModelFitter(
            counts,
            counts.samples(bootstrap, settings.seed),
            counts.folds(folds, settings.seed) if folds else None,
            varied,
        )
        fits = []
        for position, candidate in enumerate([*candidates, fitter.chance(candidates[0].unfitted)], 1):
            _log.debug("model %d of %d (%s)", position, len(candidates) + 1, model_name(candidate.key))
            fits.append(fitter.fit(candidate))
        baselines = [fitted for fitted in fits if "name" in fitted.candidate.key]
        # Models that differ only by rounding stay in the order that they were asked for.
        fits = sorted(fits[: -len(baselines)], key=lambda fitted: round(fitted.row["aic"], 6))
        tables = _by_group(fitter, fits, settings) if by else {}
        tables["predictions"] = _stacked(fits, lambda fitted: cells.assign(predicted=fitted.predictions()))
        tables |= {"people": _stacked(fits, fitter.people)} if counts.people and (varied or folds) else {}
        tables |= {"differences": fitter.differences([*fits, *baselines])} if folds else {}
    models, baselines_table = (
        pd.DataFrame([fitted.candidate.key | fitted.row for fitted in own]) for own in (fits, baselines)
    )
    notes += [*choice_warnings(counts, cells, bootstrap, frees_lapse=experiment.frees_lapse), *fitter.notes]
    for note in [*notes, *estimate_warnings(models)]:
        warnings.warn(note, ResultWarning, stacklevel=2)
    return Calibration(
        models=models,
        baselines=baselines_table,
        profiles=_stacked(fits, FittedModel.profiles),
        choices=float(counts.chosen["count"].sum()),
        left_out=float(cells["count"][cells["left_out"]].sum()),
        free=experiment.free,
        games=counts.chosen["question" if is_function else "game"].nunique(),
        participants=counts.participants,
        resampled="participants" if counts.resamples_participants else "trials",
        inputs=experiment.inputs,
        **tables,
    )


class _Experiment(NamedTuple):
    counts: ChoiceCounts
    labels: pd.DataFrame  # of each cell
    candidates: list[Candidate]  # the models, and then any baselines
    free: list[str]
    inputs: tuple[str, ...]
    frees_lapse: bool = False


def _of_functions(
    given: Any, choices: Any, parameters: Any, labels: list[Any], by: Any, notes: list[str]
) -> _Experiment:
    functions = []
    for name, function in (
        given if isinstance(given, Mapping) else {getattr(given, "__name__", "function"): given}
    ).items():
        labels = [
            getattr(function, kind, None) if own is None else own for own, kind in zip(labels, _SIDES, strict=True)
        ]
        functions.append(
            UserFunction.of(str(name), function, parameters, [None if own is None else list(own) for own in labels])
        )
        labels = functions[0].labels
    if unknown := [name for name in parameters if not any(name in own.ranges for own in functions)]:
        raise InputError(f"parameters has {format_labels(unknown)}, which no function takes")
    require_distinct("the table of estimates", ["model", "name", "parameters", "converged", *parameters])
    rows, reading = read_responses(choices, labels[0], labels[1], by)
    counts, unfitted = (
        ChoiceCounts.of_responses(rows, *map(len, labels)),
        dict.fromkeys(parameters, Estimate(status=UNUSED)),
    )
    chosen, notes[:] = torch.tensor(counts.chosen.index.to_numpy()), reading.warnings
    candidates = [
        Candidate(
            {"model": own.name},
            unfitted | dict.fromkeys(own.ranges, Estimate()),
            own.model(chosen),
            own.model(slice(None)),
        )
        for own in functions
    ]
    cells = pd.DataFrame(product(*labels), columns=["condition", "response"])
    return _Experiment(counts, cells, candidates, list(parameters), (reading.description,))


def _of_games(
    given: Any, choices: Any, free: Any, settings: "_Settings", by: Any, leave_out_false: bool, notes: list[str]
) -> _Experiment:
    games, games_reading = read_games(given)
    free = _free_parameters(free, games)
    if any(depth == LIMIT for depth, _ in settings.models):
        _require_plain(games)
    rows, reading = read_choices(choices, games, by)
    counts = ChoiceCounts.of(games, rows, keep_ruled_out=not leave_out_false)
    frees_lapse = "lapse" not in free and counts.chosen["ruled_out"].any()
    free |= {"lapse"} if frees_lapse else set()
    if counts.chosen.empty or (frees_lapse and counts.chosen["ruled_out"].all()):
        raise InputError(
            "a zero weight or prior rules out every choice: check that the games give true pairs a weight above 0"
        )
    notes += [*games_reading.warnings, *reading.warnings]
    if unplayed := [games[at].name for at in np.setdiff1d(range(len(games)), rows.game)]:
        notes.append(
            f"games without choices: {format_labels(unplayed)}. "
            "Check for a misspelt name, which takes rows from its game"
        )
    if emptied := [label for label in rows.groups if label not in counts.groups]:
        notes.append(f"no choice is left to fit in the groups {format_labels(emptied)}")
    keys = [{"depth": depth, "prior_at": prior_at} for depth, prior_at in settings.models]
    candidates, inputs = (
        list(game_candidates(games, counts, free, keys, notes)),
        (games_reading.description, reading.description),
    )
    return _Experiment(counts, counts.labels(games), candidates, sorted(free - {"alpha"}), inputs, frees_lapse)


def _require_varied(varied: list[str], candidates: list[Candidate], counts: ChoiceCounts, by: str | None) -> None:
    free = list(dict.fromkeys(own.name for candidate in candidates for own in candidate.chosen.space.parameters))
    if len(varied) > 2 or not set(varied) <= set(free):
        raise InputError(f"random_effects takes one or two of the free parameters, {format_labels(free)}; got {varied}")
    if varied and (len(counts.people) < 2 or by):
        raise InputError("random_effects needs a participant column with several people, and does not go with by")


def _stacked(fits: list[FittedModel], rows: Callable[[FittedModel], pd.DataFrame]) -> pd.DataFrame:
    return pd.concat([fitted.named(rows(fitted)) for fitted in fits], ignore_index=True)


def _by_group(fitter: ModelFitter, fits: list[FittedModel], settings: "_Settings") -> dict[str, pd.DataFrame]:
    """The fields `groups` and `comparison`."""
    tables, resamples = (
        [(fitted, fitter.fit_each(fitted)) for fitted in fits],
        max(settings.bootstrap, FEWEST_RESAMPLES),
    )
    comparison = pd.DataFrame(
        [fitted.candidate.key | compare_with_shared(fitted.row, table) for fitted, table in tables]
    )
    comparison["p_value"] = [fitter.p_value(fitted, resamples, settings.seed) for fitted in fits]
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
