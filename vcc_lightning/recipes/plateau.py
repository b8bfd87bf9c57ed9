"""The rule by which `stop_early` ends a run."""

import math
from dataclasses import dataclass

from vcc_lightning.recipes.rates import cosine

CHECK_INTERVAL = 50
_LEAST_PATIENCE = 100
_LEAST_GAIN = 1e-3  # nats


@dataclass
class Plateau:
    """Watches the loss on fixed training rows, once the steps descend the objective.

    Steps gain nothing if the later half of them, and at least 100, have not lowered that loss by 0.001 nats. The
    learning rates then fall to 0 over a few more steps, since a run that ends at high rates ends on their noise.
    """

    steps: int  # the length that the run was given
    first_step: int | None = None
    best_step: int = 0
    best_loss: float = math.inf
    found_at: int | None = None  # the step at which the steps were found to gain nothing

    def update(self, step: int, loss: float) -> None:
        """Take the `loss` before the step of that number."""
        self.first_step = step if self.first_step is None else self.first_step
        if loss < self.best_loss - _LEAST_GAIN:
            self.best_step, self.best_loss = step, loss
        elif step - self.best_step >= max(_LEAST_PATIENCE, self.best_step - self.first_step):
            self.found_at = step

    @property
    def last_step(self) -> float:
        """The number of steps after which the run ends, or ∞ while they still gain."""
        return math.inf if self.found_at is None else self.found_at + max(CHECK_INTERVAL, self.found_at // 2)

    def rate_share(self, step: int) -> float:
        """The share of the recipe's learning rates that the `step` of that number takes."""
        if self.found_at is None:
            return 1.0
        return cosine(min((step - self.found_at) / (self.last_step - self.found_at), 1))
