"""The LightningCLI that every command on a run goes through."""

import secrets
from contextlib import AbstractContextManager
from typing import Any, cast

from jsonargparse import get_loader
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from vcc_lightning.callbacks.checkpointing import CHECKPOINT_EVERY
from vcc_lightning.errors import InputError, require_positive
from vcc_lightning.internals import attach
from vcc_lightning.ranks import Ranks
from vcc_lightning.runs.configs import by_flag
from vcc_lightning.runs.folder import run_settings
from vcc_lightning.runs.invocation import Invocation
from vcc_lightning.runs.launch import joined
from vcc_lightning.runs.parser import BriefParser
from vcc_lightning.runs.quiet import quiet_lightning
from vcc_lightning.runs.tasks import TASKS

SEEDS = 2**32
# These may differ from node to node.
_LOCAL_SETTINGS = ("data.path", "trainer.default_root_dir", "trainer.devices", "trainer.logger")


class RunCommand(LightningCLI):
    """Parses, checks and runs one invocation. Subclasses make the Trainer and act."""

    model: Any
    datamodule: Any

    def __init__(self, invocation: Invocation) -> None:
        self.invocation, self.task = invocation, TASKS[invocation.task]
        with quiet_lightning():
            super().__init__(
                self.task.module,
                self.task.datamodule,
                save_config_callback=None,
                seed_everything_default=0,
                parser_class=BriefParser,
                auto_configure_optimizers=False,
            )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Only the command that was asked for, since each one's parser takes a while to build."""
        command = self.invocation.command
        return {command: LightningCLI.subcommands()[command] | {"weights_only", "verbose", "return_predictions"}}

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """In the order of interest, which is that of --help."""
        self._command_parser = cast(BriefParser, parser)
        self._command_parser.command = self.invocation.command
        task = self.invocation.task
        parser.add_argument("--task", default=task, help=f"Where hypotheses come from: {', '.join(TASKS)}.")
        parser.add_argument("--name", default=task, help="The run goes to logs/NAME/version_N.")
        parser.add_argument(
            "--checkpoint_every", type=int, default=CHECKPOINT_EVERY, help="Steps between writes of last.ckpt."
        )
        parser.add_lightning_class_args(self.task.module, "model")
        parser.add_lightning_class_args(self.task.datamodule, "data")
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in self.task.trainer.items()})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(self.invocation.arguments)
        config = self.config[self.invocation.command]
        if config.seed_everything is True:
            config.seed_everything = secrets.randbelow(SEEDS)
        if config.seed_everything is False or not 0 <= config.seed_everything < SEEDS:
            raise InputError(f"seed_everything must be true or from 0 to {SEEDS - 1}; got {config.seed_everything}")
        require_positive("checkpoint_every", config.checkpoint_every)
        self.checkpoint_every = config.checkpoint_every

    def before_instantiate_classes(self) -> None:
        dump = self._command_parser.dump(self.config[self.invocation.command], skip_unset=False)
        self.settings = run_settings(get_loader("yaml")(dump))
        if self.invocation.stored:
            self.invocation.stored.require_same(self.settings, ("model", "trainer.precision"))

    @property
    def ranks(self) -> Ranks:
        return Ranks(self.trainer.global_rank, self.trainer.world_size)

    def set_up_data(self, stage: str) -> None:
        attach(self.trainer, self.model, self.datamodule)
        self.datamodule.setup(stage)
        self.settings["data"] |= self.datamodule.settings_taken()

    def with_other_ranks(self) -> AbstractContextManager[None]:
        stored = self.invocation.stored
        shared = {key: value for key, value in by_flag(self.settings).items() if not key.startswith(_LOCAL_SETTINGS)}
        shared |= {"the table's checksum": self.datamodule.fingerprint, "the checkpoint's step": stored and stored.step}
        return joined(self.trainer, self.ranks, shared)

    @property
    def trainer_settings(self) -> dict[str, Any]:
        settings = dict(vars(self.config_init[self.invocation.command].trainer))
        return settings | {"callbacks": listed(settings["callbacks"])}


def listed(value: Any) -> list[Any]:
    """Lightning takes its callbacks and loggers as a list, as one object, or as a switch."""
    return [] if value is None or isinstance(value, bool) else value if isinstance(value, list) else [value]
