"""Pass a language down generations of newcomers, and plot its structure: python generations.py [GENERATIONS [STEPS]].

In each generation a new learner hears the old teacher describe half of the combinations. A new teacher learns to talk
to that learner, and the new pair then plays together on all combinations.
"""

import sys

import lightning
import pandas as pd

import vcc_lightning as vcc

given = [int(word) for word in sys.argv[1:]]
generations, steps = *given, *(8, 600)[len(given) :]


def train(name: str, holdout: float, **start: str) -> tuple[str, dict]:
    model = vcc.CommunicationModule(6, epsilon=0.5, message_length=3, likelihood="categorical", **start)
    summary = vcc.Summary(f"logs/generations/{name}")
    trainer = lightning.Trainer(max_steps=steps, callbacks=[summary], logger=False, enable_checkpointing=False)
    trainer.fit(model, vcc.PointsDataModule(bundled="attributes", holdout=holdout))
    trainer.save_checkpoint(path := f"logs/generations/{name}/last.ckpt", weights_only=False)
    return path, summary.values


lightning.seed_everything(0)
# The founders have the paper's plain recipe, so that their language has room to change.
pair, scores = train("founders", 0, recipe="paper")
history = [scores]
for generation in range(1, generations + 1):
    lightning.seed_everything(generation)  # another half is held out
    pupil, _ = train(f"learner_{generation}", 0.5, init_from=pair, frozen="teacher")
    newcomers, _ = train(f"teacher_{generation}", 0, init_from=pupil, frozen="learner")
    pair, scores = train(f"pair_{generation}", 0, init_from=newcomers)
    history.append(scores)

structure = pd.DataFrame(history)[["success", "topographic_similarity", "positional_disentanglement"]].astype(float)
print(structure.rename_axis("generation").round(3))
structure.plot(marker="o", xlabel="generation", ylim=(0, 1.05)).figure.savefig("logs/generations/structure.png")
