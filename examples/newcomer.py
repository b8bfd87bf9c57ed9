"""A new learner meets an old teacher, who does not change. Does it come to mean what the old learner meant?"""

import lightning

import vcc_lightning as vcc

lightning.seed_everything(0)
data = vcc.MixtureDataModule(vcc.GaussianMixture([[-2, 0], [2, 0], [0, 3]], 3 * [[[1, 0], [0, 1]]]))
old = vcc.CommunicationModule(vocabulary_size=3)
trainer = lightning.Trainer(max_steps=500, default_root_dir="logs")
trainer.fit(old, data)

new = vcc.CommunicationModule(
    vocabulary_size=3, init_from=trainer.checkpoint_callback.best_model_path, frozen="teacher"
)
lightning.Trainer(max_steps=250, default_root_dir="logs", callbacks=[vcc.Summary()]).fit(new, data)
gap = (new.infer([0, 1, 2]).mean - old.infer([0, 1, 2]).mean).norm(dim=1).max()
print(f"The two learners' means are at most {gap:.3f} apart.")
