"""`vcc encode`, `vcc decode` and `vcc export`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vcc_lightning._utils.files import atomic_write, require_replaceable
from vcc_lightning._utils.terminal import echo
from vcc_lightning.channels.unique import are_shared
from vcc_lightning.datamodules.hypotheses import numbered_coordinates
from vcc_lightning.datamodules.points import PointsDataModule
from vcc_lightning.errors import InputError
from vcc_lightning.modules.communication import CommunicationModule
from vcc_lightning.runs.stored import StoredRun
from vcc_lightning.tables.attributes import decode
from vcc_lightning.tables.reading import read_table
from vcc_lightning.tables.writing import write_csv

_COLUMN = "datum_"


def codec_command(command: str, flags: Namespace) -> None:
    stored = StoredRun.open(flags.ckpt_path)
    module = stored.load_module()
    if not isinstance(module, CommunicationModule):
        raise InputError(f"{command} is not for a run on a lexicon: vcc predict writes its teacher's choices")
    if command == "export":
        module.export(flags.out)
        echo(f"Wrote encoder.pt2 and decoder.pt2 to {flags.out}")
        return
    require_replaceable([flags.out], [flags.file, *(stored.files if "settings" in stored.checkpoint else [])])
    (_encode if command == "encode" else _decode)(module, stored, flags)


def _encode(module: CommunicationModule, stored: StoredRun, flags: Namespace) -> None:
    if flags.file:
        image_size = (
            stored.checkpoint.get("settings", {}).get("data", {}).get("image_size") if flags.file.is_dir() else None
        )
        data = PointsDataModule(flags.file, module.coordinates, holdout=0, image_size=image_size)
        data.serve(module)
        data.load(0)
    elif not isinstance(data := stored.load_datamodule(), PointsDataModule):
        raise InputError("this run has no table of its own: name the file to encode")
    if data.dropped_rows and flags.out.suffix.lower() == ".npy":
        raise InputError("some rows have missing values, so an array of ids would not line up: write a .csv file")
    rows: Any = data.predicted_hypotheses()
    rows = rows[:, : data.dimension] if data.datum_shape else rows
    if module.attribute_values:
        rows = decode(rows.numpy(), module.attribute_values, data.coordinates or [])
    codes = module.encode(rows, unique=flags.unique)
    columns = pd.DataFrame(codes.reshape(len(codes), -1).numpy()).add_prefix(_COLUMN)
    identifiers = data.identifiers.rename(columns=lambda name: f"input_{name}" if name.startswith(_COLUMN) else name)
    _write(flags.out, codes.numpy(), pd.concat([identifiers, columns], axis=1))
    shared = f" {int(are_shared(codes).sum()):,} share their message with another row." if module.channel.length else ""
    echo(f"Wrote the ids of {len(codes):,} rows to {flags.out}.{shared}")


def _decode(module: CommunicationModule, stored: StoredRun, flags: Namespace) -> None:
    table, channel = read_table(flags.file), module.channel
    table.require_rows()
    named = [name for name in table.frame if name.lower().startswith(_COLUMN)]
    # By number, since a spreadsheet's columns may have been moved.
    names = sorted(named, key=lambda name: (len(name), name.lower())) or list(table.frame)
    codes = np.column_stack([table.numbers(name) for name in names])
    if not channel.is_continuous:
        if wrong := np.argwhere(codes % 1 != 0).tolist():
            raise InputError(f"{table.place(table.frame.index[wrong[0][0]], names[wrong[0][1]])} is not a whole number")
        codes = codes.astype(np.int64)
    decoded = module.decode(
        codes[:, 0] if codes.shape[1] == 1 and not (channel.length or channel.is_continuous) else codes
    )
    if isinstance(decoded, pd.DataFrame):
        _write(flags.out, decoded.to_numpy(str), decoded)
    else:
        columns = module.coordinates or numbered_coordinates(channel.dimension)
        _write(flags.out, decoded.numpy(), pd.DataFrame(decoded.flatten(1).numpy(), columns=columns, copy=False))
    echo(f"Wrote what the learner recovers from {len(codes):,} rows to {flags.out}")


def _write(out: Path, array: np.ndarray, table: pd.DataFrame) -> None:
    if out.suffix.lower() == ".csv":
        write_csv(table, out)
        return
    with atomic_write(out) as file:
        np.save(file, array)
