"""What the callbacks share: the folder that they write in, and the exact references, which are worked out once."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from lightning.pytorch import Callback, LightningModule, Trainer

from vcc_lightning._utils.files import Target, is_url
from vcc_lightning.errors import InputError
from vcc_lightning.evaluation.plans import ExactReference
from vcc_lightning.modules.base import AgentsModule
from vcc_lightning.modules.lexicon import LexiconModule

Value = TypeVar("Value")
# Beside each module and not in it, since training must not see what it is scored against.
_REFERENCES: WeakKeyDictionary[LightningModule, tuple[dict[str, float], Any]] = WeakKeyDictionary()


class AgentsCallback(Callback):
    """A callback for one of this package's modules."""

    module_class: type = AgentsModule

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if not isinstance(module, self.module_class):
            wanted = "LexiconModule" if self.module_class is LexiconModule else "CommunicationModule or a LexiconModule"
            raise InputError(f"{type(self).__name__} needs a {wanted}; got {type(module).__name__}")
        _REFERENCES.pop(module, None)


class FolderCallback(AgentsCallback):
    """A callback that writes files: in `dirpath`, or else in the Trainer's `log_dir`."""

    def __init__(self, dirpath: str | None = None) -> None:
        self.dirpath: str | os.PathLike[str] | None = dirpath

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        super().setup(trainer, module, stage)
        self._folder = os.fspath(self.dirpath or trainer.log_dir or trainer.default_root_dir)

    def file(self, name: str | Path) -> Target:
        """The path of the file `name` in the folder, or its URL if the folder is one, such as s3://bucket/run."""
        if is_url(self._folder):
            return f"{self._folder.rstrip('/')}/{Path(name).as_posix()}"
        return Path(self._folder).expanduser() / name


def cached_reference(module: AgentsModule, compute: Callable[[], Value]) -> Value:
    """`compute()`, cached for all the callbacks of this call of the Trainer, until ε or δ changes."""
    weights = module.objective.as_dict()
    if module not in _REFERENCES or _REFERENCES[module][0] != weights:
        _REFERENCES[module] = weights, compute()
    return _REFERENCES[module][1]


def exact_reference(module: LexiconModule) -> ExactReference:
    """The exact solver's limits for the module's members, at its present ε and δ."""

    def solved() -> ExactReference:
        data = module.source
        data.require_loaded()
        members = module.members_of(data)
        if data.all_labels != module.members.labels or len(members) != module.members.total:
            raise InputError("the LexiconDataModule does not have the labels and the members that the module has")
        lexicons, settings = data.lexicons(list(members.values())), module.objective.as_dict() | module.priors_on(data)
        return ExactReference.of(members, lexicons, data.labelled(lexicons[0]), settings, is_joint=module.is_joint)

    return cached_reference(module, solved)
