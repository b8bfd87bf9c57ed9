"""`vcc.calibrate`."""

import logging
import warnings
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import pandas as pd
import torch

from vcc_lightning.calibration.notes import about_choices, about_estimates, model_name
from vcc_lightning.calibration.result import Calibration
from vcc_lightning.calibration.settings import Settings
from vcc_lightning.calibration.study import Study
from vcc_lightning.calibration.tally import Tally
from vcc_lightning.errors import InputError, ResultWarning
from vcc_lightning.tables.choices import read_choices
from vcc_lightning.tables.games import read_games

_log = logging.getLogger(__name__)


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
        bootstrap: How many samples the 95% intervals come from. 0 skips them.
        seed: The samples depend on it and on the choices alone.
    """
    settings = Settings.of(depth, prior_at, free, bootstrap, seed)
    game_list, notes = read_games(games)
    choice_rows, more_notes = read_choices(choices, game_list)
    tally = Tally.of(game_list, choice_rows, keep_ruled_out="lapse" in settings.free)
    if tally.chosen.empty:
        raise InputError(
            "a zero weight or prior rules out every choice: check that the games give true pairs a weight above 0"
        )
    cells = tally.labelled(game_list)
    # The caller's autograd mode and device must not reach the search. A device's context slows every operation.
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with torch.inference_mode(False), on_cpu:
        study, fits = Study(game_list, tally, settings), []
        for position, key in enumerate(settings.models, 1):
            _log.debug("model %d of %d (%s)", position, len(settings.models), model_name(*key))
            fits.append(study.fit(*key))
        # Models that differ only by rounding stay in the order that they were asked for.
        fits.sort(key=lambda fitted: round(fitted.row["aic"], 6))
        predictions = [fitted.named(cells.assign(predicted=study.predict(fitted))) for fitted in fits]
        baselines = study.baselines()
    models = pd.DataFrame([fitted.key | fitted.row for fitted in fits])
    notes += [
        *more_notes,
        *about_choices(game_list, tally, cells, settings.bootstrap),
        *study.notes,
        *about_estimates(models),
    ]
    for note in notes:
        warnings.warn(note, ResultWarning, stacklevel=2)
    return Calibration(
        models=models,
        baselines=baselines,
        predictions=pd.concat(predictions, ignore_index=True),
        profiles=pd.concat([fitted.named(fitted.profiles()) for fitted in fits], ignore_index=True),
        choices=float(tally.chosen["count"].sum()),
        left_out=float(cells["count"][cells["left_out"]].sum()),
        games=tally.chosen["game"].nunique(),
        participants=tally.participants,
        resampled="participants" if tally.resamples_participants else "trials",
    )
