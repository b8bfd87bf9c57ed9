"""A channel of your own: a symbol is erased on its way to the learner, with some chance.

PYTHONPATH=examples vcc fit --model.channel erasure.Erasure --model.channel.chance 0.2
"""

import lightning
import torch
from torch import Tensor

import vcc_lightning as vcc


class Erasure(vcc.Channel):
    """The teacher sends one of K symbols. The learner hears that symbol, or with `chance` the blank, which is K."""

    def __init__(self, vocabulary_size: int = 3, chance: float = 0.1) -> None:
        super().__init__(vocabulary_size)
        self.chance = chance
        self.learner_inputs = vocabulary_size + 1

    def transition_matrix(self) -> Tensor:
        """The chance [K, K + 1] of hearing each symbol or the blank, for each symbol sent."""
        kept = (1 - self.chance) * torch.eye(self.size)
        return torch.cat([kept, torch.full((self.size, 1), self.chance)], 1)


if __name__ == "__main__":
    lightning.seed_everything(0)
    data = vcc.MixtureDataModule(vcc.GaussianMixture([[-6, 0], [6, 0], [0, 9]], 3 * [[[1, 0], [0, 1]]]))
    model = vcc.CommunicationModule(channel=Erasure(3, chance=0.2), epsilon=0.5)
    lightning.Trainer(max_steps=500, default_root_dir="logs", callbacks=[vcc.Summary()]).fit(model, data)
    print("What the learner makes of each symbol, and of the blank:", model.infer([0, 1, 2, 3]).mean, sep="\n")
