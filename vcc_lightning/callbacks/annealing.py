"""ε or δ on a schedule."""

import math
from typing import Any, Literal, cast

from lightning.pytorch import LightningModule, Trainer

from vcc_lightning.callbacks.base import AgentsCallback
from vcc_lightning.errors import InputError, require_non_negative, require_one_of, require_positive
from vcc_lightning.modules.base import AgentsModule

# The rest of the run lets the agents settle at the final value, while the learning rates still allow it.
_USUAL_SHARE = 0.7


class Anneal(AgentsCallback):
    """Moves ε or δ in a straight line, step by step. The warm start and the results are for the value at the end.

    Args:
        name: "epsilon" or "delta".
        start: The value in the first step.
        end: The value in step number `steps`, and from then on.
        steps: By default, 70% of the run's. A resumed run keeps the schedule, even if it is made longer.

    Examples:
        >>> model, anneal = vcc.LexiconModule(), vcc.Anneal("epsilon", start=2.0, end=1.0, steps=21)
        >>> Trainer(max_steps=11, callbacks=[anneal]).fit(model, vcc.LexiconDataModule(size=3))
        >>> model.epsilon
        1.5
    """

    def __init__(self, name: Literal["epsilon", "delta"], start: float, end: float, steps: int | None = None) -> None:
        require_one_of("Anneal's name", name, ("epsilon", "delta"))
        require_non_negative("Anneal's start", start)
        require_non_negative("Anneal's end", end)
        if steps is not None:
            require_positive("Anneal's steps", steps)
        self.name, self.start, self.end, self.steps = name, float(start), float(end), steps and int(steps)
        self._length = self.steps

    @property
    def state_key(self) -> str:
        return f"Anneal({self.name}, {self.start}, {self.end}, {self.steps})"

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        super().setup(trainer, module, stage)
        if sum(isinstance(other, Anneal) and other.name == self.name for other in cast(Any, trainer).callbacks) > 1:
            raise InputError(f"more than one Anneal sets {self.name}")
        if stage == "fit":
            self._length = self._length if trainer.global_step else self.steps
            setattr(module, self.name, self.end)

    def on_train_start(self, trainer: Trainer, module: AgentsModule) -> None:
        self._length = self._length or math.ceil(_USUAL_SHARE * (module.known_steps or module.usual_steps))
        setattr(module, self.name, self._value_in(max(trainer.global_step, 1)))

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        setattr(module, self.name, self._value_in(trainer.global_step + 1))

    def state_dict(self) -> dict[str, Any]:
        return {"length": self._length}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._length = state_dict["length"]

    def _value_in(self, step: int) -> float:
        """The value in `step`, where the first step is 1."""
        if self._length is None or step >= self._length:
            return self.end
        return self.start + (self.end - self.start) * (step - 1) / (self._length - 1)
