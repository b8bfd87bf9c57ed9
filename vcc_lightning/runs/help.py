"""The --help of the commands on a run, in our words and without Python's types."""

from argparse import SUPPRESS, Action, ArgumentParser

from jsonargparse import DefaultHelpFormatter

from vcc_lightning.shipped import presets

_OTHER_TABLE = " For a run on a table, --data.path FILE takes another table."
_PURPOSES = {
    "fit": "Train a teacher and a learner, and score them beside the exact references.",
    "validate": f"Score a checkpoint on the points of its summary.{_OTHER_TABLE}",
    "test": f"Score a checkpoint on new points of its mixture, or otherwise as validate does.{_OTHER_TABLE}",
    "predict": f"Write the teacher's choice for each hypothesis to a CSV file.{_OTHER_TABLE}",
}
_WORDING = {
    "config": "A preset or a YAML file. Several stack, and later ones win.",
    "print_config": "Print every setting, with the rest of the Trainer's, and exit.",
    "seed_everything": "Fixes the weights and the data. true draws a seed.",
    "ckpt_path": "A checkpoint or a run's folder. Its settings come with it.",
    "model.teacher.help": "List the settings of the class that you name, such as MLPTeacher.",
    "model.learner.help": "The same for GaussianLearner, MixtureLearner, CategoricalLearner or your own.",
    "model.optimizer.help": "The same for an optimiser, such as AdamW.",
    "model.lr_scheduler.help": "The same for a scheduler, such as CosineAnnealingLR.",
    "data.marginal.help": "List the settings of the class that you name, such as GaussianMixture.",
    "trainer.max_steps": "The run's length. The learning rates follow it.",
    "trainer.max_epochs": "The run's length in passes over a table or a lexicon, in place of max_steps.",
    "trainer.accumulate_grad_batches": "Batches in each step. The δ term takes each batch's own f_T.",
    "trainer.default_root_dir": "Where runs go, in place of logs/.",
    "trainer.precision": "32-true, 64-true or bf16-mixed.",
    "trainer.accelerator": "cpu or gpu.",
    "trainer.devices": "How many share the run: GPUs, or processes on a CPU. 1 if unset.",
    "trainer.val_check_interval": "Steps between validations. If unset, a tenth of the run, and at least 250.",
}
_ON_A_CHECKPOINT = ("help", "ckpt_path", "out", "trainer.accelerator", "trainer.devices")
_TITLES = {"model": "the agents", "data": "the hypotheses", "trainer": "the trainer", "ckpt_path": "an earlier run"}


class PlainFormatter(DefaultHelpFormatter):
    def _get_help_string(self, action: Action) -> str:
        is_plain = isinstance(action.default, int | float | str) and action.default not in (SUPPRESS, "auto")
        return (action.help or "") + (" (default: %(default)s)" if is_plain else "")


def reword(parser: ArgumentParser, command: str) -> None:
    """Only just before it is printed, since jsonargparse also leaves a hidden flag out of the saved config."""
    parser.description = _PURPOSES[command]
    if command == "fit":
        parser.usage = "vcc fit [--config PRESET_OR_FILE] [flags]"
        parser.epilog = f"The presets are {', '.join(presets())}. A preset replaces some of these defaults."
    else:
        parser.usage = f"vcc {command} --ckpt_path RUN [flags]"
    for group in parser._action_groups:
        for action in group._group_actions:
            group.title = _TITLES.get(action.dest, group.title)
            action.help = _WORDING.get(action.dest, action.help) if _is_shown(action.dest, command) else SUPPRESS
            action.option_strings = [flag for flag in action.option_strings if not flag.endswith("+")]


def _is_shown(setting: str, command: str) -> bool:
    if command != "fit":
        return setting in _ON_A_CHECKPOINT
    # The Trainer's forty flags would bury the model's.
    return setting in _WORDING or (setting not in _TITLES and not setting.startswith("trainer."))
