"""Small modules, loaders and Trainers, made as a user would, and the objective written out in NumPy."""

from functools import partial

import lightning
import numpy as np
import torch
from lightning.pytorch import Callback
from scipy.special import rel_entr
from torch.utils.data import DataLoader

import vcc_lightning as vcc

_rng = np.random.default_rng(0)
KINDS = torch.arange(150) % 3
# Far from the origin, and close enough for the teacher to be unsure.
ROWS = torch.tensor(50 + 10 * (np.array([[0, 0], [4, 0], [0, 4]])[KINDS] + _rng.normal(size=(150, 2)))).float()
NARROW = {"depth": 2, "width": 16}
# Lightning's advice on workers, intervals and the like.
IGNORED = "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"


def small_module(**settings):
    agents = {"teacher": partial(vcc.MLPTeacher, **NARROW), "learner": partial(vcc.GaussianLearner, **NARROW)}
    return vcc.CommunicationModule(**{"vocabulary_size": 3, **agents, **settings})


def small_lexicon_module(**settings):
    agents = {"teacher": partial(vcc.MLPTeacher, **NARROW), "learner": partial(vcc.CategoricalLearner, **NARROW)}
    return vcc.LexiconModule(**agents | settings)


def trainer(**settings):
    switches = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return lightning.Trainer(**{"accelerator": "cpu", **dict.fromkeys(switches, False), **settings})


def loader(batch_size=64, **settings):
    return DataLoader(ROWS, batch_size=batch_size, **settings)


def fitted(module, data=None, ckpt_path=None, **settings):
    """The module, and a checkpoint of it."""
    used = trainer(**settings)
    used.fit(module, loader() if data is None else data, ckpt_path=ckpt_path)
    used.save_checkpoint(path := f"{id(module)}-{used.global_step}.ckpt", weights_only=False)
    return module, path


def loss_of(module, rows=ROWS, epsilon=1.0, delta=0.0):
    """From `teach` and `infer` alone, under a uniform μ."""
    q = module.teach(rows).probs.double().numpy()
    log_p = module.infer(range(q.shape[1])).log_prob(rows.double()[:, None]).numpy()
    rate, marginal_kl = rel_entr(q, 1 / q.shape[1]).sum(1).mean(), rel_entr(q.mean(0), 1 / q.shape[1]).sum()
    return -(q * log_p).sum(1).mean() + epsilon * rate + delta * marginal_kl


def weights_of(network):
    return torch.cat([value.detach().double().flatten() for value in network.state_dict().values()])


def difference(one, other):
    """The largest, over the weights of both agents."""
    pairs = ((one.teacher, other.teacher), (one.learner, other.learner))
    return max(float((weights_of(ours) - weights_of(theirs)).abs().max()) for ours, theirs in pairs)


class Watch(Callback):
    """Keeps what `read(trainer, module, outputs)` gives after each batch."""

    def __init__(self, read):
        self.read, self.seen = read, []

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.seen.append(self.read(trainer, module, outputs))


def after_step(step, act):
    return Watch(lambda trainer, module, _: trainer.global_step == step and act(trainer, module))


def stop_after(step):
    return after_step(step, lambda trainer, _: setattr(trainer, "should_stop", True))
