"""Fitting each model and baseline to one experiment, and the rows that report them."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from vcc_lightning.calibration.counts import ChoiceCounts
from vcc_lightning.calibration.estimates import FIXED, UNUSED, Estimate, estimate_parameters, model_name
from vcc_lightning.calibration.games import Design
from vcc_lightning.calibration.groups import fit_from_starts, fit_groups, held_out_log_probs, information_criteria
from vcc_lightning.calibration.likelihood import IMPOSSIBLE, ChoiceModel
from vcc_lightning.calibration.optimize import Fit, fit_model
from vcc_lightning.calibration.parameters import LIMIT, Depth, ParameterSpace, feature_ranges, has_effect, parameters_of
from vcc_lightning.calibration.random_effects import RandomEffects
from vcc_lightning.calibration.significance import resampled_p_value
from vcc_lightning.tables.games import ReferenceGame

# Weights that are moved by a few roundings must move the log-likelihood by less than this, in nats.
_ROUNDINGS, _STEADY = 2e-15, 0.01
_STARTS = 4


class Candidate(NamedTuple):
    """A model to fit, which may be a user's function or a table of games."""

    key: dict[str, Any]  # the columns that name it
    unfitted: dict[str, Estimate]  # every parameter's columns, unless the parameter is estimated
    chosen: ChoiceModel  # of the cells that have choices
    whole: ChoiceModel  # of all cells
    nudged: ChoiceModel | None = None  # like `chosen`, on a lexicon that differs by rounding
    alike: Any = None  # candidates that share this are the same model


def game_candidates(
    games: Sequence[ReferenceGame],
    counts: ChoiceCounts,
    free: Collection[str],
    keys: list[dict[str, Any]],
    notes: list[str],
) -> Iterator[Candidate]:
    """The model of `games` for each depth and prior_at in `keys`, and then the literal baselines. `notes` may grow."""
    played = [games[position] for position in counts.chosen["game"].unique()]
    known, ranges = parameters_of(games, free), feature_ranges(played)
    notes += [
        f"no game that was played has unequal {'costs' if name == 'cost' else f'values of {name}'}, so their "
        "weight makes no difference"
        for name, size in ranges.items()
        if name in free and not size
    ]
    replacing = [parameter.replaces for parameter in known.values() if parameter.replaces]
    chosen, whole = (Design.of(games, own, replacing) for own in (counts.chosen, counts.cells))
    generator, baselines = torch.Generator().manual_seed(0), {"literal listener": "last"}
    shares = (1 - _ROUNDINGS * torch.rand(own.lexicons.shape, generator=generator).double() for own in chosen.batches)
    nudged = replace(chosen, batches=[replace(own, lexicons=own.lexicons * next(shares)) for own in chosen.batches])
    baselines |= {"literal, with prior": "every"} if any(np.ptp(game.hypothesis_prior) for game in played) else {}
    for key in [*keys, *({"name": name} for name in baselines)]:
        depth: Depth = key.get("depth", 0)
        prior_at, space = key.get("prior_at") or baselines[key["name"]], ParameterSpace.of(known, free, depth, ranges)
        unfitted = {
            name: Estimate(parameter.fixed, status=FIXED)
            if (name, depth) == ("alpha", LIMIT) or (has_effect(name, depth) and name not in free)
            else Estimate()
            if has_effect(name, depth)
            else Estimate(status=UNUSED)
            for name, parameter in known.items()
        }
        # With one pragmatic listener at most, it is also the last. The limit forgets the literal one.
        alike = {0: "last", 1: "last", LIMIT: "every"}.get(depth, prior_at) if prior_at == "pragmatic" else prior_at
        models = [design.model(depth, prior_at, space) for design in (chosen, whole, nudged)]
        yield Candidate(key, unfitted, models[0], models[1], models[2], (depth, alike))


@dataclass(frozen=True)
class FittedModel:
    candidate: Candidate
    model: ChoiceModel
    fit: Fit
    effects: RandomEffects | None
    row: dict[str, Any] = field(default_factory=dict)  # its estimates and scores
    held_out: np.ndarray | None = None  # the score of each participant, or of one trial in each fold and cell

    def named(self, rows: pd.DataFrame) -> pd.DataFrame:
        """`rows`, with the columns that name this model first."""
        return rows.assign(**self.candidate.key)[[*self.candidate.key, *rows.columns]]

    def profiles(self) -> pd.DataFrame:
        rows = [
            (parameter.name, parameter.value(coordinate), self.fit.log_likelihood - drop)
            for parameter, profile in zip(self.model.space.parameters, self.fit.profiles, strict=True)
            for coordinate, drop in zip(profile.coordinates, profile.drops, strict=True)
            if self.fit.log_likelihood > IMPOSSIBLE
        ]
        kinds = {"parameter": str, "value": float, "log_likelihood": float}
        return pd.DataFrame(rows, columns=list(kinds)).astype(kinds)

    def predictions(self) -> np.ndarray:
        """The probability of every cell, chosen or not. Under random effects it is the population's mean."""
        if not self.effects:
            return self.candidate.whole.log_probs(self.fit.point[None])[0][0].exp().numpy()
        logs, _, log_weights, _ = self.effects.at_nodes(
            self.candidate.whole, self.model.space.values(self.fit.point[None])
        )
        return (log_weights.exp() @ logs[0].exp()).numpy()


class ModelFitter:
    """Fits models to one experiment, and collects their warnings in `notes`."""

    def __init__(self, counts: ChoiceCounts, samples: np.ndarray, folds: np.ndarray | None, varied: list[str]) -> None:
        """`samples` and `folds` are those of `counts`. The parameters in `varied` differ between people."""
        self._choices, self._counts = counts, torch.tensor(counts.chosen["count"].to_numpy())
        self._samples, self._folds, self._varied = torch.from_numpy(samples), folds, varied
        self._fitted: dict[Any, FittedModel] = {}
        self.notes: list[str] = []

    def fit(self, candidate: Candidate) -> FittedModel:
        name, same = (
            model_name(candidate.key),
            candidate.alike and (candidate.alike, "name" in candidate.key and bool(self._varied)),
        )
        if not same or same not in self._fitted:
            self._fitted[same] = fitted = self._search(candidate)
            self._note_doubts(fitted, name)
        fitted = replace(self._fitted[same], candidate=candidate)
        found, fit = self._estimates(fitted, fitted.fit, bootstrap=not fitted.effects), fitted.fit
        self.notes += [
            f"the bootstrap samples vary too little to show how uncertain {parameter} is ({name}), "
            "so its interval also holds all that a likelihood ratio test allows"
            for parameter, estimate in found.items()
            if estimate.samples_too_alike
        ]
        log_likelihood = _or_impossible(fit.log_likelihood)
        row = _columns(found) | {"log_likelihood": log_likelihood, "parameters": len(fit.point)}
        row |= information_criteria(log_likelihood, len(fit.point), float(self._counts.sum()))
        row |= {"converged": fit.converged or log_likelihood == -math.inf}
        return replace(fitted, row=row) if self._folds is None else self._with_held_out(replace(fitted, row=row), name)

    def chance(self, parameters: Collection[str]) -> Candidate:
        """The baseline that guesses uniformly."""
        log_guess = -torch.tensor(self._choices.chosen["options"].to_numpy(float)).log()[None]
        model = ChoiceModel(
            lambda values: (log_guess.expand(len(values[""]), -1), values[""][:, 0] == 0),
            ParameterSpace((), {"": 0.0}),
            1_000,
        )
        return Candidate({"name": "chance"}, dict.fromkeys(parameters, Estimate(status=UNUSED)), model, model)

    def _search(self, candidate: Candidate) -> FittedModel:
        model, parameters = candidate.chosen, candidate.chosen.space.parameters
        varied = [own.name for own in parameters if own.name in self._varied and "name" not in candidate.key]
        samples = self._samples[:0] if varied else self._samples
        if candidate.nudged or math.prod(own.grid for own in parameters) <= model.space.most_points:
            fit = fit_model(model, self._counts, samples)
        else:
            starts = torch.cat([model.space.upper[None] / 2, model.space.grid()])
            starts = starts[
                [0, *model.log_likelihood_grid(starts, self._counts[None])[:, 0].topk(_STARTS - 1).indices.tolist()]
            ]
            model, fit = fit_from_starts(model, self._counts, samples, starts)
        if not varied or fit.log_likelihood < IMPOSSIBLE:
            return FittedModel(candidate, model, fit, None)
        effects, model, fit = RandomEffects.fitted(
            model, varied, torch.from_numpy(self._choices.by_participant.toarray()), fit.point
        )
        return FittedModel(candidate, model, fit, effects)

    def _with_held_out(self, fitted: FittedModel, name: str) -> FittedModel:
        folds, people = np.asarray(self._folds), self._choices.by_participant
        is_by_cell = not (fitted.effects or not people.shape[0])
        logs, converged = held_out_log_probs(
            fitted.model, torch.from_numpy(folds @ people if is_by_cell else folds), fitted.fit.point
        )
        scores = (people @ logs.numpy().T).T if is_by_cell else logs.numpy()
        total = _or_impossible(float((scores * folds).sum()))
        if not converged and total > -math.inf:
            self.notes.append(f"the fit to some fold did not converge ({name}): it uses the best point reached")
        scores = (scores * folds).sum(0) if people.shape[0] else scores.ravel()
        return replace(
            fitted,
            row=fitted.row | {"held_out_log_likelihood": total},
            held_out=np.where(scores < IMPOSSIBLE, -np.inf, scores),
        )

    def differences(self, fits: Sequence[FittedModel]) -> pd.DataFrame:
        """Each model's held-out log-likelihood less each later one's, with the standard error."""
        weights, rows = np.ones(len(self._choices.people)) if self._choices.people else np.ravel(self._folds), []  # type: ignore[arg-type]
        for one, other in combinations(fits, 2):
            with np.errstate(invalid="ignore"):
                gaps, own = (np.asarray(one.held_out) - np.asarray(other.held_out))[weights > 0], weights[weights > 0]
                variance = own @ (gaps - own @ gaps / own.sum()) ** 2 * own.sum() / (own.sum() - 1)
                rows.append(
                    (model_name(one.candidate.key), model_name(other.candidate.key), own @ gaps, np.sqrt(variance))
                )
        return pd.DataFrame(rows, columns=["model", "other", "difference", "standard_error"])

    def people(self, fitted: FittedModel) -> pd.DataFrame:
        """A row for each participant, with any posteriors and any held-out score."""
        columns: dict[str, Any] = {"participant": self._choices.people, "choices": self._choices.by_participant.sum(1)}
        columns |= fitted.effects.posteriors(fitted.model.space, fitted.fit) if fitted.effects else {}
        return pd.DataFrame(columns | ({} if fitted.held_out is None else {"held_out_log_likelihood": fitted.held_out}))

    def fit_each(self, fitted: FittedModel) -> pd.DataFrame:
        """A row for each group, under the model that was `fitted` to all."""
        model, groups, rows = fitted.model, torch.from_numpy(self._choices.group_counts()), []
        shared = model.log_likelihood_grid(fitted.fit.point[None], groups)[0].tolist()
        fits = fit_groups(model, groups, fitted.fit.point)
        for label, choices, fit, of_shared in zip(
            self._choices.groups, groups.sum(1).tolist(), fits, shared, strict=True
        ):
            rows.append(
                {"group": label, "choices": choices}
                | _columns(self._estimates(fitted, fit, bootstrap=False))
                | {
                    "log_likelihood": _or_impossible(fit.log_likelihood),
                    "shared_log_likelihood": _or_impossible(of_shared),
                    "converged": fit.converged or fit.log_likelihood < IMPOSSIBLE,
                }
            )
        if failures := sum(not row["converged"] for row in rows):
            name = model_name(fitted.candidate.key)
            self.notes.append(f"the fits to {failures:,} of {len(rows):,} groups did not converge ({name})")
        return pd.DataFrame(rows)

    def p_value(self, fitted: FittedModel, resamples: int, seed: int) -> float:
        """For the null hypothesis that all groups share the parameters of the model that was `fitted` to all."""
        if not len(fitted.fit.point) or len(self._choices.groups) < 2 or fitted.fit.log_likelihood < IMPOSSIBLE:
            return math.nan
        return resampled_p_value(fitted.candidate.whole, fitted.fit.point, self._choices, resamples, seed)

    def _estimates(self, fitted: FittedModel, fit: Fit, *, bootstrap: bool) -> dict[str, Estimate]:
        found = fitted.candidate.unfitted | {f"{name}_sd": Estimate(status=UNUSED) for name in self._varied}
        if fit.log_likelihood < IMPOSSIBLE:
            return found
        return found | estimate_parameters(fitted.model.space.parameters, fit, bootstrap=bootstrap)

    def _note_doubts(self, fitted: FittedModel, name: str) -> None:
        fit, candidate = fitted.fit, fitted.candidate
        if fit.log_likelihood < IMPOSSIBLE:
            remedy = "free the lapse rate" if candidate.nudged else "mix in a lapse rate"
            self.notes.append(f"some choice has no chance at all ({name}), so that log-likelihood is -inf: {remedy}")
            return
        if candidate.nudged and not fitted.effects:
            nudged: Tensor = candidate.nudged.log_likelihood_grid(fit.point[None], self._counts[None])
            if abs(float(nudged) - fit.log_likelihood) > _STEADY:
                self.notes.append(
                    f"the fit rests on a tie in a lexicon, which rounding may have broken ({name}): each level "
                    "magnifies a difference by alpha, so try a smaller depth"
                )
        if not fit.converged:
            self.notes.append(f"the fit did not converge ({name}): its likelihood may be higher than is shown")
        if failures := int((~fit.refits.converged).sum()):
            self.notes.append(
                f"{failures:,} of {len(self._samples):,} bootstrap fits did not converge ({name}): "
                "the intervals use the best points that they reached"
            )


def _columns(found: dict[str, Estimate]) -> dict[str, Any]:
    return {column: value for name, estimate in found.items() for column, value in estimate.columns(name).items()}


def _or_impossible(log_likelihood: float) -> float:
    return -math.inf if log_likelihood < IMPOSSIBLE else log_likelihood
