"""The checks on the settings that both modules have."""

import math

from vcc_lightning.errors import InputError, require_non_negative, require_positive
from vcc_lightning.recipes.base import PeakRates


def require_trainable(epsilon: float, delta: float, peaks: PeakRates) -> None:
    require_non_negative("model.epsilon", epsilon)
    if delta == math.inf:
        raise InputError("model.delta must be finite for training: try a large one, such as 100")
    require_non_negative("model.delta", delta)
    for agent, rate in peaks._asdict().items():
        if rate is not None:
            require_positive(f"model.{agent}_learning_rate", rate)
