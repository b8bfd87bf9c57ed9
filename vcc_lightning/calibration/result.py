"""What `calibrate` returns."""

from dataclasses import dataclass

import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """Models of one experiment, fitted to the same choices. docs/calibration.md lists the tables' columns."""

    models: pd.DataFrame  # a row for each, the lowest AIC first
    baselines: pd.DataFrame  # chance and the literal listener, with a name in place of the depth and prior_at
    predictions: pd.DataFrame  # a row for each model and cell
    profiles: pd.DataFrame  # the best log-likelihood of each model, at many values of each parameter
    choices: float  # how many were fitted
    left_out: float
    games: int  # those that have choices
    participants: int | None  # None if they are not named
    resampled: str  # "participants" or "trials"

    def __repr__(self) -> str:
        shown = ["depth", "prior_at", "alpha", "alpha_status", "log_likelihood", "aic", "bic"]
        return f"Calibration on {self.choices:,.10g} choices\n{self.models[shown]}"
