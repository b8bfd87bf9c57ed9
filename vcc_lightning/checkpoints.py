"""Reading a checkpoint, and bringing an older one to the present format."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vcc_lightning.errors import InputError
from vcc_lightning.files import require_known_format

# A change to what a checkpoint holds needs a new number, and a step in `upgrade`.
CHECKPOINT_FORMAT = 2
LAST_CHECKPOINT = Path("checkpoints/last.ckpt")
_DATAMODULES = {"mixture": "MixtureDataModule", "points": "PointsDataModule", "lexicon": "LexiconDataModule"}


def checkpoint_path(path: str | os.PathLike[str]) -> Path:
    """`path` is a checkpoint or a run's folder."""
    path = Path(path).expanduser()
    return path / LAST_CHECKPOINT if path.is_dir() else path


def read_checkpoint(path: Path, *, weights_only: bool = True) -> dict[str, Any]:
    """The checkpoint in the file at `path`, on the CPU and in the present format."""
    if not path.is_file():
        raise InputError(f"there is no checkpoint {path}")
    try:
        checkpoint = _load_intact(path, weights_only)
    except Exception as error:  # A damaged file fails in any of a dozen ways.
        raise InputError(f"cannot read {path}: it is damaged, or not a vcc_lightning checkpoint") from error
    upgrade(checkpoint, path)
    return checkpoint


def upgrade(checkpoint: Any, source: Path | str) -> None:
    """Check `checkpoint`, and bring it to the present format in place. `source` names it in errors."""
    if not isinstance(checkpoint, dict) or "format_version" not in checkpoint:
        raise InputError(f"{source} is not a vcc_lightning checkpoint")
    require_known_format(checkpoint["format_version"], source, CHECKPOINT_FORMAT)
    is_first = checkpoint["format_version"] == 1
    for entry in ("state_dict", "global_step", "settings" if is_first else "hyper_parameters"):
        if entry not in checkpoint:
            raise InputError(f"{source} is not a whole vcc_lightning checkpoint: it has no {entry}")
    if is_first:
        _from_format_1(checkpoint)


def is_on_lexicon(checkpoint: Mapping[str, Any]) -> bool:
    return "ensemble.support" in checkpoint["state_dict"]


def require_same_shapes(saved: Mapping[str, Any], own: Mapping[str, Any], source: Path | str) -> None:
    """Refuse the state dictionary `saved` unless it has the entries and the shapes of `own`."""
    for name in {**own, **saved}:
        theirs, ours = (_described(state, name) for state in (saved, own))
        if theirs != ours:
            raise InputError(
                f"{source} holds agents of another shape: {name.partition('.')[2]} is {theirs} there and {ours} here. "
                "Give the data, the vocabulary and the networks that it was trained with"
            )


def _described(state: Mapping[str, Any], name: str) -> str:
    if name not in state:
        return "absent"
    return str(list(state[name].shape)) if isinstance(state[name], Tensor) else "present"


def _from_format_1(checkpoint: dict[str, Any]) -> None:
    """Format 1 had the run's settings, and no hyperparameters. Its weights have the same names."""
    settings, state = checkpoint["settings"], checkpoint["state_dict"]
    weights = {name: settings["model"][name] for name in ("epsilon", "delta")}
    checkpoint |= {"format_version": 2, "hyper_parameters": dict(settings["model"]), "initial_objective": weights}
    data = checkpoint.setdefault(_DATAMODULES[settings["task"]], {"fingerprint": None})
    data["seed"] = settings["seed_everything"]
    if not is_on_lexicon(checkpoint):
        checkpoint["hyper_parameters"]["hypothesis_shape"] = [len(checkpoint["coordinates"])]
        if "recipe._extra_state" in state:
            state["recipe._extra_state"]["guide"] = weights
        return
    checkpoint |= {"starts_from_lexicon": True, "kept_objective": True}
    data |= {"labels": checkpoint["labels"], "noise_scales": settings["data"]["noise_scales"] or []}
    if "loops" in checkpoint:
        # Lightning counts the steps of manual optimisation, which this was, in another place.
        loop = checkpoint["loops"]["fit_loop"]
        steps = loop["epoch_loop.manual_optimization.optim_step_progress"]
        loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"] = steps


def _load_intact(path: Path, weights_only: bool) -> Any:
    """torch.load does not look at the archive's checksums, and would take changed bytes for weights."""
    with path.open("rb") as file:
        if damaged := zipfile.ZipFile(file).testzip():
            raise zipfile.BadZipFile(f"wrong checksum in {damaged}")
        file.seek(0)
        return torch.load(file, map_location="cpu", weights_only=weights_only)
