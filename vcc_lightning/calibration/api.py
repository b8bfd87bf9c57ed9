"""`vcc.calibrate`: fit each model and each baseline to the same choices and the same bootstrap samples."""

import logging
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch

from vcc_lightning.calibration.counts import ChoiceCounts
from vcc_lightning.calibration.estimates import (
    FIXED,
    UNUSED,
    Estimate,
    choice_warnings,
    estimate_parameters,
    estimate_warnings,
    model_name,
)
from vcc_lightning.calibration.likelihood import PARAMETERS, ChoiceModel, Design, ParameterSpace, cost_range
from vcc_lightning.calibration.optimize import Fit, fit_model
from vcc_lightning.errors import InputError, ResultWarning
from vcc_lightning.exact.alternation import PRIOR_PLACES
from vcc_lightning.exact.conversion import as_choice, as_whole_number
from vcc_lightning.tables.experiments import ReferenceGame, read_choices, read_games

_log = logging.getLogger(__name__)
# Each one is scored at every point of a grid, which can have 13,000.
_MOST_SAMPLES = 20_000
# Weights that are moved by a few roundings must move the log-likelihood by less than this, in nats.
_ROUNDINGS, _STEADY = 2e-15, 0.01


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """The result of `calibrate`.

    Attributes:
        models: A row for each model, with the lowest AIC first. It has `depth` and `prior_at`; four columns for each
            parameter, such as `alpha`, `alpha_low`, `alpha_high` and `alpha_status`; and `log_likelihood`,
            `parameters`, `aic`, `bic` and `converged`.
        baselines: The same for chance and the literal listener, with a `name` in place of `depth` and `prior_at`.
        predictions: A row for each model and each option of each question. It has `depth`, `prior_at`, `game`,
            `role`, `datum`, `hypothesis`, `count`, `left_out`, `observed` and `predicted`. `observed` is a share of
            the question's choices that were not left out, and is NaN if there are none.
        profiles: The best `log_likelihood` of each model, with one `parameter` held at a `value`.
        choices: The number of choices that were fitted.
        left_out: The number of choices that a zero weight or prior rules out.
        games: The number of games that have choices.
        participants: Their number, or None if they are not named.
        resampled: What the bootstrap resampled, "participants" or "trials".
        inputs: One line for each of the two tables, on how it was read.
    """

    models: pd.DataFrame  # a row for each, the lowest AIC first
    baselines: pd.DataFrame  # chance and the literal listener, with a name in place of the depth and prior_at
    predictions: pd.DataFrame  # a row for each model and cell
    profiles: pd.DataFrame  # the best log-likelihood of each model, at many values of each parameter
    choices: float  # how many were fitted
    left_out: float
    games: int  # those that have choices
    participants: int | None  # None if they are not named
    resampled: str  # "participants" or "trials"
    inputs: tuple[str, str]

    def __repr__(self) -> str:
        shown = ["depth", "prior_at", "alpha", "alpha_status", "log_likelihood", "aic", "bic"]
        return f"Calibration on {self.choices:,.10g} choices\n{self.models[shown]}"


def calibrate(
    games: Any,
    *,
    choices: Any,
    depth: int | Iterable[int] = 1,
    prior_at: str | Iterable[str] = "every",
    free: str | Iterable[str] = (),
    bootstrap: int = 200,
    seed: int = 0,
) -> Calibration:
    """Maximise Σ count · log((1 - lapse) p + lapse / options), where p is the speaker or the listener of `rsa`.

    Args:
        games: A DataFrame or a file, with game, datum, hypothesis, weight, and perhaps hypothesis_prior and cost.
        choices: Likewise, with game, role (teacher or learner), datum, hypothesis, and perhaps count and participant.
        depth: One depth or several.
        prior_at: One or several of "every", "pragmatic" and "last". Each pair with a depth is a model.
        free: What to estimate besides α: any of "delta", "cost" (a weight on the costs) and "lapse".
        bootstrap: The number of samples for the 95% intervals, up to 20,000. 0 skips them.
        seed: The samples depend on it and on the choices alone.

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
    settings = _Settings.of(depth, prior_at, free, bootstrap, seed)
    game_list, games_reading = read_games(games)
    choice_rows, choices_reading = read_choices(choices, game_list)
    choice_counts = ChoiceCounts.of(game_list, choice_rows, keep_ruled_out="lapse" in settings.free)
    if choice_counts.chosen.empty:
        raise InputError(
            "a zero weight or prior rules out every choice: check that the games give true pairs a weight above 0"
        )
    cells = choice_counts.labelled(game_list)
    # The caller's autograd mode and device must not reach the search. A device's context slows every operation.
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with torch.inference_mode(False), on_cpu:
        fitter, fits = _ModelFitter(game_list, choice_counts, settings), []
        for position, key in enumerate(settings.models, 1):
            _log.debug("model %d of %d (%s)", position, len(settings.models), model_name(*key))
            fits.append(fitter.fit(*key))
        # Models that differ only by rounding stay in the order that they were asked for.
        fits.sort(key=lambda fitted: round(fitted.row["aic"], 6))
        predictions = [fitted.named(cells.assign(predicted=fitter.predict(fitted))) for fitted in fits]
        baselines = fitter.baselines()
    models = pd.DataFrame([fitted.key | fitted.row for fitted in fits])
    notes = [
        *games_reading.warnings,
        *choices_reading.warnings,
        *choice_warnings(game_list, choice_counts, cells, settings.bootstrap),
        *fitter.notes,
        *estimate_warnings(models),
    ]
    for note in notes:
        warnings.warn(note, ResultWarning, stacklevel=2)
    return Calibration(
        models=models,
        baselines=baselines,
        predictions=pd.concat(predictions, ignore_index=True),
        profiles=pd.concat([fitted.named(fitted.profiles()) for fitted in fits], ignore_index=True),
        choices=float(choice_counts.chosen["count"].sum()),
        left_out=float(cells["count"][cells["left_out"]].sum()),
        games=choice_counts.chosen["game"].nunique(),
        participants=choice_counts.participants,
        resampled="participants" if choice_counts.resamples_participants else "trials",
        inputs=(games_reading.description, choices_reading.description),
    )


@dataclass(frozen=True)
class _Settings:
    """The checked settings of `calibrate`."""

    models: list[tuple[int, str]]  # each one's depth and prior_at
    free: frozenset[str]
    bootstrap: int
    seed: int

    @staticmethod
    def of(depth: Any, prior_at: Any, free: Any, bootstrap: Any, seed: Any) -> "_Settings":
        depths = _several(depth, lambda each: as_whole_number("depth", each))
        places = _several(prior_at, lambda each: as_choice("prior_at", each, PRIOR_PLACES))
        if not depths or not places:
            raise InputError(f"{'prior_at' if depths else 'depth'} is empty: give one value or several")
        names = _several(() if free is None else free, lambda each: as_choice("free", each, list(PARAMETERS)))
        if as_whole_number("bootstrap", bootstrap) > _MOST_SAMPLES:
            raise InputError(f"bootstrap must be at most {_MOST_SAMPLES:,}; got {bootstrap:,}")
        numbers = int(bootstrap), as_whole_number("seed", seed)
        return _Settings(list(product(depths, places)), frozenset(["alpha", *names]), *numbers)


def _several(given: Any, checked: Callable[[Any], Any]) -> list[Any]:
    """`given`, which is one value or many, as a list of `checked` values without repeats."""
    is_many = isinstance(given, Iterable) and not isinstance(given, str)
    return list(dict.fromkeys(map(checked, given if is_many else [given])))


@dataclass(frozen=True)
class _FittedModel:
    model: ChoiceModel
    fit: Fit
    row: dict[str, Any]  # its estimates and scores

    @property
    def key(self) -> dict[str, Any]:
        return {"depth": self.model.depth, "prior_at": self.model.prior_at}

    def named(self, rows: pd.DataFrame) -> pd.DataFrame:
        """`rows`, with this model's depth and prior_at as their first columns."""
        return rows.assign(**self.key)[[*self.key, *rows.columns]]

    def profiles(self) -> pd.DataFrame:
        rows = [
            (parameter.name, parameter.value(coordinate), self.fit.log_likelihood - drop)
            for parameter, profile in zip(self.model.space.parameters, self.fit.profiles, strict=True)
            for coordinate, drop in zip(profile.coordinates, profile.drops, strict=True)
        ]
        kinds = {"parameter": str, "value": float, "log_likelihood": float}
        return pd.DataFrame(rows, columns=list(kinds)).astype(kinds)


class _ModelFitter:
    """Fits models to one experiment, and collects their warnings in `notes`."""

    def __init__(self, games: Sequence[ReferenceGame], choice_counts: ChoiceCounts, settings: _Settings) -> None:
        chosen = choice_counts.chosen
        self._played = [games[position] for position in chosen["game"].unique()]
        self._free, self._cost_range = settings.free, cost_range(self._played)
        self._chosen_cells, self._all_cells = Design.of(games, chosen), Design.of(games, choice_counts.cells)
        noise = np.random.default_rng(0).uniform
        nudged = [
            replace(game, lexicon=game.lexicon * (1 - noise(0, _ROUNDINGS, game.lexicon.shape))) for game in games
        ]
        self._nudged_cells = Design.of(nudged, chosen)
        self._counts = torch.tensor(chosen["count"].to_numpy())
        self._samples = torch.from_numpy(choice_counts.samples(settings.bootstrap, settings.seed))
        self._fits: dict[tuple[int, str], Fit] = {}
        self.notes: list[str] = []
        if "cost" in self._free and not self._cost_range:
            self.notes.append("no game that was played has unequal costs, so their weight makes no difference")

    def fit(self, depth: int, prior_at: str) -> _FittedModel:
        model = ChoiceModel(self._chosen_cells, depth, prior_at, ParameterSpace.of(self._free, depth, self._cost_range))
        # With one pragmatic listener at most, it is also the last.
        same = (depth, "last" if depth <= 1 and prior_at == "pragmatic" else prior_at)
        if same not in self._fits:
            self._fits[same] = fit_model(model, self._counts, self._samples)
            self._note_doubts(model, self._fits[same])
        fit = self._fits[same]
        found = {
            name: Estimate() if name in self._free else Estimate(parameter.fixed, status=FIXED)
            for name, parameter in PARAMETERS.items()
        }
        if not depth:
            found |= dict.fromkeys(("alpha", "delta", "cost"), Estimate(status=UNUSED))
        found |= estimate_parameters(model.space.parameters, fit)
        self.notes += [
            f"the bootstrap samples vary too little to show how uncertain {name} is ({model_name(depth, prior_at)}), "
            "so its interval also holds all that a likelihood ratio test allows"
            for name, estimate in found.items()
            if estimate.samples_too_alike
        ]
        return _FittedModel(model, fit, self._row(found, fit.log_likelihood, len(fit.point), fit.converged))

    def predict(self, fitted: _FittedModel) -> np.ndarray:
        """The probability of every cell, chosen or not."""
        return replace(fitted.model, design=self._all_cells).log_probs(fitted.fit.point[None])[0][0].exp().numpy()

    def baselines(self) -> pd.DataFrame:
        """A row for each literal listener, and one for chance."""
        rows = {"literal listener": self.fit(0, "last").row}
        if any(np.ptp(game.hypothesis_prior) for game in self._played):
            rows["literal, with prior"] = self.fit(0, "every").row
        chance = float(self._chosen_cells.log_guess @ self._counts)
        rows["chance"] = self._row(dict.fromkeys(PARAMETERS, Estimate(status=UNUSED)), chance, 0, True)
        return pd.DataFrame([{"name": name} | row for name, row in rows.items()])

    def _row(self, found: dict[str, Estimate], log_likelihood: float, parameters: int, converged: bool) -> dict:
        columns = {
            column: value for name, estimate in found.items() for column, value in estimate.columns(name).items()
        }
        return columns | {
            "log_likelihood": log_likelihood,
            "parameters": parameters,
            "aic": 2 * parameters - 2 * log_likelihood,
            "bic": math.log(self._counts.sum()) * parameters - 2 * log_likelihood,
            "converged": converged,
        }

    def _note_doubts(self, model: ChoiceModel, fit: Fit) -> None:
        name = model_name(model.depth, model.prior_at)
        nudged = replace(model, design=self._nudged_cells).log_likelihood_grid(fit.point[None], self._counts[None])
        if abs(float(nudged) - fit.log_likelihood) > _STEADY:
            self.notes.append(
                f"the fit rests on a tie in a lexicon, which rounding may have broken ({name}): each level magnifies "
                "a difference by alpha, so try a smaller depth"
            )
        if not fit.converged:
            self.notes.append(f"the fit did not converge ({name}): its likelihood may be higher than is shown")
        if failures := int((~fit.refits.converged).sum()):
            self.notes.append(
                f"{failures:,} of {len(self._samples):,} bootstrap fits did not converge ({name}): "
                "the intervals use the best points that they reached"
            )
