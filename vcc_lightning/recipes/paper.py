"""The recipe of the paper's section 6.3.3: a random start, and Adam on a cosine from 5e-4 to 1e-5."""

from vcc_lightning.recipes.base import Rates, Recipe
from vcc_lightning.recipes.schedules import cosine

_FIRST_RATE, _LAST_RATE = 5e-4, 1e-5


def paper_rate(progress: float, peak: float | None = None) -> float:
    return (peak or _FIRST_RATE) * cosine(progress, end=_LAST_RATE / _FIRST_RATE)


class PaperRecipe(Recipe):
    adam_betas = (0.9, 0.999)

    @property
    def peak_rates(self) -> Rates:
        return self.rates(0, 1)

    def rates(self, step: int, steps: int) -> Rates:
        return Rates(*(paper_rate(step / steps, peak) for peak in (*self.peaks, None)))
