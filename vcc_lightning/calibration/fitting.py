"""Fitting each model and baseline to one experiment, and the rows that report them."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from vcc_lightning.calibration.counts import ChoiceCounts
from vcc_lightning.calibration.estimates import FIXED, UNUSED, Estimate, estimate_parameters, model_name
from vcc_lightning.calibration.groups import fit_groups, held_out_log_likelihood, information_criteria
from vcc_lightning.calibration.likelihood import IMPOSSIBLE, ChoiceModel, Design
from vcc_lightning.calibration.optimize import Fit, fit_model
from vcc_lightning.calibration.parameters import LIMIT, Depth, ParameterSpace, feature_ranges, has_effect, parameters_of
from vcc_lightning.calibration.significance import resampled_p_value
from vcc_lightning.tables.games import ReferenceGame

# Weights that are moved by a few roundings must move the log-likelihood by less than this, in nats.
_ROUNDINGS, _STEADY = 2e-15, 0.01


@dataclass(frozen=True)
class FittedModel:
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
            if self.fit.log_likelihood > IMPOSSIBLE
        ]
        kinds = {"parameter": str, "value": float, "log_likelihood": float}
        return pd.DataFrame(rows, columns=list(kinds)).astype(kinds)


class ModelFitter:
    """Fits models to one experiment, and collects their warnings in `notes`."""

    def __init__(
        self,
        games: Sequence[ReferenceGame],
        choice_counts: ChoiceCounts,
        free: Collection[str],
        samples: np.ndarray,
        folds: np.ndarray | None,
    ) -> None:
        """`samples` and `folds` are counts of the chosen cells, [count, cells]."""
        chosen = choice_counts.chosen
        self._played = [games[position] for position in chosen["game"].unique()]
        self._known, self._free, self._ranges = parameters_of(games, free), free, feature_ranges(self._played)
        replacing = [parameter.replaces for parameter in self._known.values() if parameter.replaces]
        self._chosen_cells, self._all_cells = (
            Design.of(games, own, replacing) for own in (chosen, choice_counts.cells)
        )
        noise = np.random.default_rng(0).uniform
        nudged = [
            replace(game, lexicons=game.lexicons * (1 - noise(0, _ROUNDINGS, game.lexicons.shape))) for game in games
        ]
        self._nudged_cells = Design.of(nudged, chosen, replacing)
        self._counts = torch.tensor(chosen["count"].to_numpy())
        self._samples, self._folds = torch.from_numpy(samples), None if folds is None else torch.from_numpy(folds)
        self._fits: dict[tuple[Depth, str], Fit] = {}
        self.notes = [
            f"no game that was played has unequal {'costs' if name == 'cost' else f'values of {name}'}, so their "
            "weight makes no difference"
            for name, size in self._ranges.items()
            if name in free and not size
        ]

    def fit(self, depth: Depth, prior_at: str, name: str | None = None) -> FittedModel:
        """Fit one model. Warnings call it `name`, or by default by its depth and prior_at."""
        space = ParameterSpace.of(self._known, self._free, depth, self._ranges)
        model, name = ChoiceModel(self._chosen_cells, depth, prior_at, space), name or model_name(depth, prior_at)
        # With one pragmatic listener at most, it is also the last. The limit forgets the literal one.
        alike = {0: "last", 1: "last", LIMIT: "every"}.get(depth, prior_at)
        same = (depth, alike if prior_at == "pragmatic" else prior_at)
        if same not in self._fits:
            self._fits[same] = fit_model(model, self._counts, self._samples)
            self._note_doubts(model, self._fits[same], name)
        fit = self._fits[same]
        found = self._estimates(model, fit, bootstrap=True)
        self.notes += [
            f"the bootstrap samples vary too little to show how uncertain {parameter} is ({name}), "
            "so its interval also holds all that a likelihood ratio test allows"
            for parameter, estimate in found.items()
            if estimate.samples_too_alike
        ]
        row = self._row(found, fit.log_likelihood, len(fit.point), fit.converged)
        if self._folds is not None:
            held_out, converged = held_out_log_likelihood(model, self._folds, fit.point)
            row["held_out_log_likelihood"] = _or_impossible(held_out)
            if not converged and held_out > IMPOSSIBLE:
                self.notes.append(f"the fit to some fold did not converge ({name}): it uses the best point reached")
        return FittedModel(model, fit, row)

    def fit_each(self, fitted: FittedModel, labels: Sequence[str], counts: np.ndarray) -> pd.DataFrame:
        """A row for each group with `labels` and `counts` [groups, cells], under the model that was `fitted` to all."""
        model, groups, rows = fitted.model, torch.from_numpy(counts), []
        shared = model.log_likelihood_grid(fitted.fit.point[None], groups)[0].tolist()
        fits = fit_groups(model, groups, fitted.fit.point)
        for label, choices, fit, of_shared in zip(labels, counts.sum(1), fits, shared, strict=True):
            rows.append(
                {"group": label, "choices": choices}
                | _columns(self._estimates(model, fit, bootstrap=False))
                | {
                    "log_likelihood": _or_impossible(fit.log_likelihood),
                    "shared_log_likelihood": _or_impossible(of_shared),
                    "converged": fit.converged or fit.log_likelihood < IMPOSSIBLE,
                }
            )
        if failures := sum(not row["converged"] for row in rows):
            name = model_name(model.depth, model.prior_at)
            self.notes.append(f"the fits to {failures:,} of {len(rows):,} groups did not converge ({name})")
        return pd.DataFrame(rows)

    def p_value(self, fitted: FittedModel, counts: ChoiceCounts, resamples: int, seed: int) -> float:
        """For the null hypothesis that all groups share the parameters of the model that was `fitted` to all."""
        if not len(fitted.fit.point) or len(counts.groups) < 2 or fitted.fit.log_likelihood < IMPOSSIBLE:
            return math.nan
        return resampled_p_value(
            replace(fitted.model, design=self._all_cells), fitted.fit.point, counts, resamples, seed
        )

    def predict(self, fitted: FittedModel) -> np.ndarray:
        """The probability of every cell, chosen or not."""
        return replace(fitted.model, design=self._all_cells).log_probs(fitted.fit.point[None])[0][0].exp().numpy()

    def baselines(self) -> pd.DataFrame:
        """A row for each literal listener, and one for chance."""
        rows = {"literal listener": self.fit(0, "last", "the baseline: literal listener").row}
        if any(np.ptp(game.hypothesis_prior) for game in self._played):
            rows["literal, with prior"] = self.fit(0, "every", "the baseline: literal, with prior").row
        chance = float(self._chosen_cells.log_guess @ self._counts)
        rows["chance"] = self._row(dict.fromkeys(self._known, Estimate(status=UNUSED)), chance, 0, True)
        if self._folds is not None:
            rows["chance"]["held_out_log_likelihood"] = chance
        return pd.DataFrame([{"name": name} | row for name, row in rows.items()])

    def _estimates(self, model: ChoiceModel, fit: Fit, *, bootstrap: bool) -> dict[str, Estimate]:
        found = {}
        for name, parameter in self._known.items():
            fixed = Estimate(parameter.fixed, status=FIXED)
            if has_effect(name, model.depth):
                found[name] = Estimate() if name in self._free else fixed
            else:
                found[name] = fixed if (name, model.depth) == ("alpha", LIMIT) else Estimate(status=UNUSED)
        if fit.log_likelihood < IMPOSSIBLE:
            return found
        return found | estimate_parameters(model.space.parameters, fit, bootstrap=bootstrap)

    def _row(self, found: dict[str, Estimate], log_likelihood: float, parameters: int, converged: bool) -> dict:
        log_likelihood = _or_impossible(log_likelihood)
        return _columns(found) | {
            "log_likelihood": log_likelihood,
            "parameters": parameters,
            **information_criteria(log_likelihood, parameters, float(self._counts.sum())),
            "converged": converged or log_likelihood == -math.inf,
        }

    def _note_doubts(self, model: ChoiceModel, fit: Fit, name: str) -> None:
        if fit.log_likelihood < IMPOSSIBLE:
            self.notes.append(
                f"some choice has no chance at all ({name}), so that log-likelihood is -inf: free the lapse rate"
            )
            return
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


def _columns(found: dict[str, Estimate]) -> dict[str, Any]:
    return {column: value for name, estimate in found.items() for column, value in estimate.columns(name).items()}


def _or_impossible(log_likelihood: float) -> float:
    return -math.inf if log_likelihood < IMPOSSIBLE else log_likelihood
