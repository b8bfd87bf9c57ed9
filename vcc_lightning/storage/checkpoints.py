"""Finding and reading a run's checkpoints, and comparing the state dictionaries in them."""

import os
import pickle
import zipfile
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any

import fsspec
import torch
from torch import Tensor

from vcc_lightning.errors import InputError
from vcc_lightning.storage.descriptions import require_expected_classes
from vcc_lightning.storage.migrations import upgrade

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
