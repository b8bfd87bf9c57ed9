"""A user's script under a stock Trainer: python stock_ddp.py DEVICES STRATEGY. It saves what it finds."""

import sys

import lightning
import torch
from parts import ROWS, loader, small_lexicon_module, small_module, trainer, weights_of

import vcc_lightning as vcc


def found(devices, strategy):
    def stock(**settings):
        lightning.seed_everything(0, verbose=False)
        return trainer(devices=devices, strategy=strategy, precision="64-true", **settings)

    results = {}
    for recipe in ("fast", "paper"):
        used, module = stock(max_epochs=20), small_module(delta=5, recipe=recipe)
        # Lightning splits the rows, so each step has them all, whatever the devices are.
        used.fit(module, loader(len(ROWS) // devices), loader(16))
        results[recipe] = torch.cat([weights_of(module.teacher), weights_of(module.learner)])
        results[f"{recipe} val/loss"] = used.callback_metrics["val/loss"]
    if strategy == "ddp_spawn":
        return results

    used = stock(max_steps=20, callbacks=[summary := vcc.Summary(f"on{devices}")])
    used.fit(small_module(delta=5), vcc.PointsDataModule(ROWS, holdout=0.1, batch_size=33))
    results |= {"summary": summary.values["loss"], "held out": used.callback_metrics["val/loss"]}
    try:
        stock(max_steps=1).fit(small_lexicon_module(), vcc.LexiconDataModule(size=3, repeats=2))
    except ValueError as error:
        print(error)
    return results


if __name__ == "__main__":
    values = found(int(sys.argv[1]), sys.argv[2])
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        torch.save(values, "found.pt")
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
