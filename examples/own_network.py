"""Your own teacher and optimiser, with ε lowered as the run goes on."""

from functools import partial

import lightning
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

import vcc_lightning as vcc


class SmoothTeacher(vcc.Teacher):
    def __init__(self, dimension: int, vocabulary_size: int, width: int = 64) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(dimension, width), nn.SiLU(), nn.Linear(width, vocabulary_size))

    def forward(self, context: Tensor) -> Categorical:
        return Categorical(logits=self.network(context))


lightning.seed_everything(0)
data = vcc.MixtureDataModule(vcc.GaussianMixture([[-2, 0], [2, 0], [0, 3]], 3 * [[[1, 0], [0, 1]]]))
model = vcc.CommunicationModule(
    vocabulary_size=3,
    teacher=partial(SmoothTeacher, width=32),
    learner=partial(vcc.GaussianLearner, depth=1),
    optimizer=partial(torch.optim.AdamW, lr=1e-2),
    lr_scheduler=partial(torch.optim.lr_scheduler.CosineAnnealingLR, T_max=750),
)
callbacks = [vcc.Anneal("epsilon", start=1.5, end=1.0, steps=250), vcc.Summary()]
lightning.Trainer(max_steps=750, default_root_dir="logs", callbacks=callbacks).fit(model, data)
