"""A trained module with its folder and its summary, as a notebook sees it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from lightning.pytorch import Callback
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Distribution

from vcc_lightning._utils.recorded import RecordsArguments
from vcc_lightning.errors import InputError
from vcc_lightning.modules.communication import CommunicationModule
from vcc_lightning.modules.lexicon import LexiconModule
from vcc_lightning.modules.queries import has_best_response
from vcc_lightning.runs.commands import EvaluateCommand, FitCommand, FitOptions, as_list
from vcc_lightning.runs.configs import PRIORS, resolve_paths
from vcc_lightning.runs.launch import exit_with_parent
from vcc_lightning.runs.parser import Argument, resolve
from vcc_lightning.runs.stored import StoredRun
from vcc_lightning.storage.descriptions import to_plain, to_plain_prior

Config = str | os.PathLike[str]


class Run:
    """A trained run, as `fit` and `load` return it. It may stand for its folder, as in `init_from=run`.

    Attributes:
        summary: The content of summary.json, or None if there is none for these weights.
        folder: The run's folder, or None if there is none.
    """

    def __init__(
        self, module: CommunicationModule | LexiconModule, folder: Path | None, summary: dict[str, Any] | None
    ) -> None:
        # The Trainer would keep the optimiser's state and the data alive.
        module.trainer = None
        self._module, self.folder, self.summary = module.cpu(), folder and folder.resolve(), summary

    def __repr__(self) -> str:
        loss = f", loss={self.summary['loss']:.4f}" if self.summary else ""
        return f"Run(folder={self.folder}{loss})"

    def __fspath__(self) -> str:
        if self.folder is None:
            raise InputError("this run has no folder: give the path of its checkpoint")
        return str(self.folder)

    def teach(self, hypotheses: ArrayLike, *, exact: bool = False) -> Distribution:
        """q(d|h): `.probs` [N, K], or for vectors `.mean` [N, J]. It takes hypotheses [N, ...], or a lexicon's labels.

        `exact` gives the best response to the trained learner, in place of the teacher's network.
        """
        if (
            exact
            and self.folder
            and isinstance(self._module, CommunicationModule)
            and not has_best_response(self._module)
        ):
            StoredRun.open(self.folder).prepare_best_response(self._module)
        return self._module.teach(hypotheses, exact=exact)

    def infer(self, data: ArrayLike, candidates: ArrayLike | None = None) -> Distribution:
        """p(h|d) for indices [B], vectors [B, J] or messages [B, L]. On a lexicon it takes labels too.

        Under the contrastive likelihood it needs N `candidates`, and gives a Categorical whose `probs` are [B, N].
        """
        return self._module.infer(data, *([] if candidates is None else [candidates]))

    def encode(self, hypotheses: ArrayLike, *, unique: bool = False) -> Tensor:
        """The likeliest data: symbols [N], messages [N, L] or means [N, J]. With `unique`, no two share a message."""
        return self._on_points("encode").encode(hypotheses, unique=unique)

    def decode(self, data: ArrayLike) -> Any:
        """The learner's means [N, ...] in the data's units, or for attributes a DataFrame of the likeliest labels."""
        return self._on_points("decode").decode(data)

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write `encode` and `decode` to encoder.pt2 and decoder.pt2, which `torch.export.load` opens."""
        self._on_points("export").export(folder)

    def pair(self, teacher: int, learner: int) -> "Run":
        """That teacher and that learner of the run's population, with `teach`, `infer`, `encode` and `decode`."""
        return Run(self._on_points("pair").pair(teacher, learner), None, None)

    def _on_points(self, action: str) -> CommunicationModule:
        if isinstance(self._module, LexiconModule):
            raise InputError(f"{action} is not for a run on a lexicon: teach and infer give its two tables")
        return self._module

    @property
    def attribute_values(self) -> list[list[str]] | None:
        """Under a categorical likelihood, each attribute's values, in the order in which `infer` numbers them."""
        return getattr(self._module, "attribute_values", None)


def fit(
    config: Config | Sequence[Config] | None = None,
    *,
    table: ArrayLike | pd.DataFrame | None = None,
    model: Mapping[str, Any] | None = None,
    data: Mapping[str, Any] | None = None,
    trainer: Mapping[str, Any] | None = None,
    seed: int | None = None,
    name: str | None = None,
    checkpoint_every: int | None = None,
    ckpt_path: Config | None = None,
) -> Run:
    """Train a teacher and a learner. This is `vcc fit` as a function, with the same settings and the same folder.

    Args:
        config: A preset's name or a YAML file, or several to stack. By default `gaussian5`, or `points`
            if there is a `table`.
        table: A DataFrame or an array in place of `data.path`: hypotheses [N, ...], or a wide lexicon [K, N].
            It is saved in the run's folder.
        model: The `--model.*` settings, as in `{"vocabulary_size": 3, "teacher": {"depth": 1}}`.
        data: The `--data.*` settings.
        trainer: The `--trainer.*` settings. Its `callbacks` may be objects, which config.yaml leaves out.
        seed: The run's seed.
        name: The run goes to `logs/<name>/version_N`.
        checkpoint_every: The steps between writes of last.ckpt.
        ckpt_path: A checkpoint or a run's folder to resume.

    Returns:
        The trained run, with its summary and its folder.

    Raises:
        ValueError: For bad input, before anything is written.
        RuntimeError: If the loss turns NaN, a file cannot be written, or SIGTERM stops the run.
        KeyboardInterrupt: On Ctrl-C, once the step is saved.

    Examples:
        >>> run = vcc.fit("discrete", table=[[2, 1], [1, 3]])
        >>> run.summary["l1_to_exact"] < 1e-10
        True
    """
    if config is None:
        config = [] if table is None else "points"
    configs = [config] if isinstance(config, str | os.PathLike) else config
    arguments: list[Argument] = [f"--config={os.fspath(item)}" for item in configs]

    trainer, data = dict(trainer or {}), to_plain(data or {}, "data")
    callbacks = as_list(trainer.pop("callbacks", None))
    if described := [callback for callback in callbacks if not isinstance(callback, Callback)]:
        trainer["callbacks"] = described
    for key in ("columns", "long"):
        if isinstance(data.get(key), list):
            data[key] = [str(column) for column in data[key]]
    if table is not None and data.get("path") is not None:
        raise InputError("give either table or data.path, not both")
    for part in (model or {}).values():
        if changed := isinstance(part, RecordsArguments) and part.changed_attributes():
            raise InputError(
                f"{type(part).__name__}.{next(iter(changed))} was set after construction, which config.yaml could not "
                "repeat: pass it to the constructor"
            )
    given = {
        "model": model,
        "data": data,
        "trainer": trainer,
        "seed_everything": seed,
        "name": name,
        "checkpoint_every": checkpoint_every,
        "ckpt_path": ckpt_path,
    }
    settings = {key: to_plain(value, key) for key, value in given.items() if value is not None and value != {}}

    invocation = resolve("fit", [*arguments, resolve_paths(settings, Path.cwd())])
    series = {name: model[name] for name in PRIORS if model and isinstance(model.get(name), pd.Series)}
    if invocation.task == "lexicon" and series:
        priors = {name: to_plain_prior(prior, f"model.{name}") for name, prior in series.items()}
        invocation = resolve("fit", [*arguments, resolve_paths(settings, Path.cwd()), {"model": priors}])
    if table is not None and invocation.task == "mixture":
        raise InputError(
            "a table needs the points task or the lexicon task: call fit('points' or 'discrete', table=...)"
        )
    objects = [callback for callback in callbacks if isinstance(callback, Callback)]
    command = FitCommand(invocation, FitOptions(table, objects))
    if command.is_delegated and command.folder:
        return load(command.folder)
    return Run(command.model, command.folder, command.summary.values)


def load(path: Config) -> Run:
    """Open a stored run on the CPU, in its own precision. The run's data are not needed.

    Args:
        path: A run's folder or a checkpoint, of `vcc fit` or of your own Trainer.

    Returns:
        The run, ready to `teach` and `infer`.

    Examples:
        >>> folder = vcc.fit("discrete", table=[[2, 1], [1, 3]]).folder
        >>> vcc.load(folder).teach([0]).probs.numpy().round(2)
        array([[0.71, 0.29]])
    """
    stored = StoredRun.open(path)
    return Run(stored.load_module(), stored.folder, stored.summary)


def fit_with(arguments: Sequence[Argument], options: FitOptions) -> FitCommand:
    """Run `vcc fit` on `arguments`, which are words of a command line or the settings of configs."""
    return FitCommand(resolve("fit", arguments), options)


def run_command(command: str, flags: Sequence[str]) -> None:
    """`vcc fit`, `validate`, `test` or `predict`."""
    exit_with_parent()
    if command == "fit":
        fit_with(flags, FitOptions())
    else:
        EvaluateCommand(resolve(command, flags))
