"""Finding and reading a run's checkpoints, and comparing the state dictionaries in them."""

import inspect
import io
import os
import pickle
import zipfile
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any

import fsspec
import torch
from torch import Tensor

from vcc_lightning._utils.files import is_url
from vcc_lightning.errors import InputError
from vcc_lightning.storage.descriptions import require_expected_classes, same_description, to_plain
from vcc_lightning.storage.migrations import CHECKPOINT_FORMAT, upgrade

LAST_CHECKPOINT, BEST_CHECKPOINT = Path("checkpoints/last.ckpt"), Path("checkpoints/best.ckpt")
_COMPILED = "_orig_mod."


def checkpoint_path(path: str | os.PathLike[str]) -> Path:
    """The checkpoint's file, where `path` is that file, or a run's folder that has its last.ckpt."""
    path = Path(path).expanduser()
    return path / LAST_CHECKPOINT if path.is_dir() else path


def read_run(run: str | os.PathLike[str], *, weights_only: bool = True) -> tuple[Path, dict[str, Any]]:
    """The file and the content of the checkpoint at `run`. A folder gives best.ckpt if last.ckpt is clearly worse."""
    checkpoint = read_checkpoint(path := checkpoint_path(run), weights_only=weights_only)
    best = Path(run).expanduser() / BEST_CHECKPOINT
    if checkpoint.get("is_worse_than_best") and best.is_file():
        return best, read_checkpoint(best, weights_only=weights_only)
    return path, checkpoint


def read_checkpoint(source: Path | str | IO[bytes], *, weights_only: bool = True) -> dict[str, Any]:
    """The checkpoint at a path or a URL, or in an open file: on the CPU, and in the present format."""
    if isinstance(source, Path) and not source.is_file():
        raise InputError(f"there is no checkpoint {source}")
    opened = (
        source.open("rb")
        if isinstance(source, Path)
        else fsspec.open(source)
        if isinstance(source, str)
        else nullcontext(source)
    )
    with opened as file:
        try:
            checkpoint = _load_intact(file, weights_only)
        except pickle.UnpicklingError as error:
            raise InputError(
                f"cannot read {source}: it holds Python objects, which could run code. "
                "If you trust it, use load_from_checkpoint with weights_only=False"
            ) from error
        except Exception as error:  # A damaged file fails in any of a dozen ways.
            raise InputError(f"cannot read {source}: it is damaged, or not a vcc_lightning checkpoint") from error
    upgrade(checkpoint, str(source))
    for entry in ("hyper_parameters", "datamodule_hyper_parameters", "settings"):
        require_expected_classes(checkpoint.get(entry), str(source))
    return checkpoint


def checked_copy(run: Any, module_class: type, given: Collection[str], *, weights_only: bool) -> io.BytesIO:
    """The checkpoint of `run` in the present format, as a file from which Lightning can load a `module_class`.

    `given` are the names of the arguments that the user has passed again.
    """
    if isinstance(run, str | os.PathLike) and not is_url(run):
        path, checkpoint = read_run(run, weights_only=weights_only)
    else:
        path, checkpoint = run, read_checkpoint(run, weights_only=weights_only)
    require_kind(checkpoint, module_class, path)
    takes = inspect.signature(module_class).parameters
    if missing := [name for name in checkpoint.get("unsaved_agents", ()) if name in takes and name not in given]:
        raise InputError(
            f"the {missing[0]} of {path} was given as an object or a function, which a checkpoint cannot hold: "
            f"pass it again, as in {module_class.__name__}.load_from_checkpoint(path, {missing[0]}=...)"
        )
    torch.save(checkpoint, file := io.BytesIO())
    file.seek(0)
    return file


def complete_checkpoint(checkpoint: dict[str, Any], extra: dict[str, Any], unsaved: list[str]) -> None:
    """Add to Lightning's `checkpoint` its format, the module's `extra` state, and the arguments that are `unsaved`."""
    checkpoint |= {"format_version": CHECKPOINT_FORMAT, "unsaved_agents": unsaved}
    # Under weight averaging, the state is that of a copy which was made before the first step.
    checkpoint["state_dict"]["_extra_state"] = extra
    # In torch 2.8 the scheduler of stochastic weight averaging saves a function, which `weights_only` refuses.
    averaging = checkpoint.get("callbacks", {}).get("StochasticWeightAveraging", {}).get("scheduler_state") or {}
    for scheduler in (*checkpoint.get("lr_schedulers", ()), averaging):
        scheduler.pop("anneal_func", None)


def require_kind(checkpoint: Mapping[str, Any], module_class: Any, source: Path | str) -> None:
    """Refuse the checkpoint of a LexiconModule for a CommunicationModule, and the reverse."""
    if is_on_lexicon(checkpoint) != module_class.is_on_lexicon:
        other = "CommunicationModule" if module_class.is_on_lexicon else "LexiconModule"
        raise InputError(f"{source} is that of a {other}, and does not fit a {module_class.__name__}")


def require_same_settings(
    checkpoint: Mapping[str, Any], own: Mapping[str, Any], names: Collection[str], source: Path | str
) -> None:
    """Refuse `checkpoint` if one of the hyperparameters `names` is not as in `own`."""
    for name in (name for name in names if name in checkpoint["hyper_parameters"] and name in own):
        ours, theirs = own[name], to_plain(checkpoint["hyper_parameters"][name], name)
        if not (same_description(ours, theirs) if _is_described(ours) and _is_described(theirs) else ours == theirs):
            raise InputError(f"model.{name} is {ours}, but {source} was trained with {theirs}")


def _is_described(value: Any) -> bool:
    return isinstance(value, Mapping) and "class_path" in value


def extra_state(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """What the module saved in `checkpoint` besides its tensors."""
    return checkpoint["state_dict"]["_extra_state"]


def is_on_lexicon(checkpoint: Mapping[str, Any]) -> bool:
    return "ensemble.support" in checkpoint["state_dict"]


def require_same_shapes(saved: Mapping[str, Any], own: Mapping[str, Any], source: Path | str) -> None:
    """Refuse the state dictionary `saved` unless it has the entries and the shapes of `own`."""
    for name in {**own, **saved}:
        theirs, ours = (_shape_text(state, name) for state in (saved, own))
        if theirs != ours:
            raise InputError(
                f"{source} holds agents of another shape: {name.partition('.')[2]} is {theirs} there and {ours} here. "
                "Give the data, the vocabulary and the networks that it was trained with"
            )


def _shape_text(state: Mapping[str, Any], name: str) -> str:
    if name not in state:
        return "absent"
    return str(list(state[name].shape)) if isinstance(state[name], Tensor) else "present"


def with_own_names(saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """The state dictionary `saved` under the names of `own`, which differ where only one side has a compiled agent."""
    names = {name.replace(_COMPILED, ""): name for name in own}
    return {names.get(plain := name.replace(_COMPILED, ""), plain): value for name, value in saved.items()}


def _load_intact(file: IO[bytes], weights_only: bool) -> Any:
    """`torch.load`, after checking the archive's checksums. Torch would take changed bytes for weights."""
    if damaged := zipfile.ZipFile(file).testzip():
        raise zipfile.BadZipFile(f"wrong checksum in {damaged}")
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=weights_only)
