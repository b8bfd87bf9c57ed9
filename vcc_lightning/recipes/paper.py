"""The recipe of the paper's section 6.3.3: a random start, and Adam on a cosine from 5e-4 to 1e-5."""

from vcc_lightning.recipes.base import Rates, Recipe
from vcc_lightning.recipes.schedules import cosine

_FIRST_RATE, _LAST_RATE = 5e-4, 1e-5


class PaperRecipe(Recipe):
    adam_betas = (0.9, 0.999)

    def rates(self, step: int, steps: int) -> Rates:
        share = cosine(step / steps, end=_LAST_RATE / _FIRST_RATE)
        return Rates(*(share * (peak or _FIRST_RATE) for peak in (*self.peaks, None)))
