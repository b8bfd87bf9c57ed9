"""Neural iterated learning (Ren and colleagues, 2020): python generations.py [GENERATIONS [SEED]].

Each generation is a new pair. It first learns, briefly, from a sample of what the last teacher says. It then plays the
game itself. A structured language is quicker to learn, so it may be favoured.
"""

import logging
import sys

import lightning
import pandas as pd
import torch
from torch.utils.data import DataLoader

import vcc_lightning as vcc

given = [int(word) for word in sys.argv[1:]]
generations, seed = *given, *(10, 0)[len(given) :]
LEARNING_STEPS, PLAYING_STEPS = 60, 300
objects = torch.cartesian_prod(torch.arange(8), torch.arange(8))


def fit(model: vcc.CommunicationModule, rows: list | torch.Tensor, steps: int) -> None:
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    lightning.Trainer(max_steps=steps, **off).fit(model, DataLoader(rows, batch_size=64, shuffle=True))


logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
lightning.seed_everything(seed)
history, examples = [], []
for _ in range(generations + 1):
    pair = vcc.CommunicationModule(8, message_length=2, likelihood="categorical", epsilon=0.1, attribute_values=[8, 8])
    if examples:
        fit(pair, examples, LEARNING_STEPS)
    fit(pair, objects, PLAYING_STEPS)
    heard = objects[torch.randint(len(objects), (len(objects),))]
    examples = [{"hypothesis": row, "datum": said} for row, said in zip(heard, pair.teach(heard).sample(), strict=True)]
    messages = pair.encode(objects)
    success = float((pair.infer(messages).mode == objects).all(1).float().mean())
    history.append({"success": success} | vcc.language_metrics(messages, objects))

structure = pd.DataFrame(history)[["success", "topographic_similarity", "positional_disentanglement"]].astype(float)
print(structure.rename_axis("generation").round(3))
structure.plot(marker="o", xlabel="generation", ylim=(0, 1.05)).figure.savefig("generations.png")
