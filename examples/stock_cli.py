"""Lightning's own command line, over a table of points.

python examples/stock_cli.py fit --data.path penguins.csv --model.vocabulary_size 3 --trainer.max_steps 500
"""

from lightning.pytorch.cli import LightningCLI

import vcc_lightning as vcc

LightningCLI(
    vcc.CommunicationModule,
    vcc.PointsDataModule,
    seed_everything_default=0,
    trainer_defaults={"default_root_dir": "logs", "callbacks": [vcc.Summary(), vcc.SafeStop()]},
)
