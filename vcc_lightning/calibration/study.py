"""Models and baselines, all fitted to the same choices and the same bootstrap samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from vcc_lightning.calibration import search
from vcc_lightning.calibration.estimates import FIXED, UNUSED, Estimate, estimates
from vcc_lightning.calibration.likelihood import Design, Model
from vcc_lightning.calibration.notes import model_name
from vcc_lightning.calibration.parameters import PARAMETERS, Space, cost_range
from vcc_lightning.calibration.settings import Settings
from vcc_lightning.calibration.tally import Tally
from vcc_lightning.tables.games import Game

# Weights that are moved by a few roundings must move the log-likelihood by less than this, in nats.
_ROUNDINGS, _STEADY = 2e-15, 0.01


@dataclass(frozen=True)
class Fitted:
    model: Model
    fit: search.Fit
    row: dict[str, Any]  # its estimates and scores

    @property
    def key(self) -> dict[str, Any]:
        return {"depth": self.model.depth, "prior_at": self.model.prior_at}

    def named(self, rows: pd.DataFrame) -> pd.DataFrame:
        return rows.assign(**self.key)[[*self.key, *rows.columns]]

    def profiles(self) -> pd.DataFrame:
        rows = [
            (parameter.name, parameter.value(coordinate), self.fit.log_likelihood - drop)
            for parameter, profile in zip(self.model.space.parameters, self.fit.profiles, strict=True)
            for coordinate, drop in zip(profile.coordinates, profile.drops, strict=True)
        ]
        kinds = {"parameter": str, "value": float, "log_likelihood": float}
        return pd.DataFrame(rows, columns=list(kinds)).astype(kinds)


class Study:
    def __init__(self, games: Sequence[Game], tally: Tally, settings: Settings) -> None:
        chosen = tally.chosen
        self._played = [games[position] for position in chosen["game"].unique()]
        self._free, self._cost_range = settings.free, cost_range(self._played)
        self._chosen_cells, self._all_cells = Design.of(games, chosen), Design.of(games, tally.cells)
        noise = np.random.default_rng(0).uniform
        nudged = [
            replace(game, lexicon=game.lexicon * (1 - noise(0, _ROUNDINGS, game.lexicon.shape))) for game in games
        ]
        self._nudged_cells = Design.of(nudged, chosen)
        self._counts = torch.tensor(chosen["count"].to_numpy())
        self._samples = torch.from_numpy(tally.samples(settings.bootstrap, settings.seed))
        self._fits: dict[tuple[int, str], search.Fit] = {}
        self.notes: list[str] = []
        if "cost" in self._free and not self._cost_range:
            self.notes.append("no game that was played has unequal costs, so their weight makes no difference")

    def fit(self, depth: int, prior_at: str) -> Fitted:
        model = Model(self._chosen_cells, depth, prior_at, Space.of(self._free, depth, self._cost_range))
        # With one pragmatic listener at most, it is also the last.
        same = (depth, "last" if depth <= 1 and prior_at == "pragmatic" else prior_at)
        if same not in self._fits:
            self._fits[same] = search.fit(model, self._counts, self._samples)
            self._note_doubts(model, self._fits[same])
        fit = self._fits[same]
        found = {
            name: Estimate() if name in self._free else Estimate(parameter.fixed, status=FIXED)
            for name, parameter in PARAMETERS.items()
        }
        if not depth:
            found |= dict.fromkeys(("alpha", "delta", "cost"), Estimate(status=UNUSED))
        found |= estimates(model.space.parameters, fit)
        self.notes += [
            f"the bootstrap samples vary too little to show how uncertain {name} is ({model_name(depth, prior_at)}), "
            "so its interval also holds all that a likelihood ratio test allows"
            for name, estimate in found.items()
            if estimate.samples_too_alike
        ]
        return Fitted(model, fit, self._row(found, fit.log_likelihood, len(fit.point), fit.converged))

    def predict(self, fitted: Fitted) -> np.ndarray:
        """The probability of every cell, chosen or not."""
        return replace(fitted.model, design=self._all_cells).log_chances(fitted.fit.point[None])[0][0].exp().numpy()

    def baselines(self) -> pd.DataFrame:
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

    def _note_doubts(self, model: Model, fit: search.Fit) -> None:
        name = model_name(model.depth, model.prior_at)
        nudged = replace(model, design=self._nudged_cells).table(fit.point[None], self._counts[None])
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
