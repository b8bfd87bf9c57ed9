"""One cell with one seed: checked, then started, resumed or found finished."""

import gc
import time
import traceback
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from vcc_lightning.callbacks.summary import SUMMARY_FILE, read_summary
from vcc_lightning.checkpoints import LAST_CHECKPOINT
from vcc_lightning.errors import InputError, RunError
from vcc_lightning.files import FORMAT_VERSION, shown_path, write_json
from vcc_lightning.runs.api import fit_with
from vcc_lightning.runs.configs import by_flag, differing, read_config
from vcc_lightning.runs.fitting import Extras
from vcc_lightning.runs.folder import CONFIG_FILE
from vcc_lightning.studies.sweep.grid import Cell

OUTPUT_FILE = "output.txt"
# Written last, since a run draws and logs after its summary.
_FINISHED_FILE = "finished.json"
_WITHOUT_EFFECT = ("format_version", "name", "trainer.default_root_dir")


class Checked(NamedTuple):
    settings: dict[str, Any]  # all of them, as config.yaml will hold them
    fingerprint: str | None  # of the table


def check(cell: Cell, *, seed: int) -> Checked:
    """All that `fit` checks before it makes a folder."""
    with redirect_stdout(None):
        command = fit_with([*cell.arguments, {"seed_everything": seed}], Extras(only_check=True))
    if command.settings["trainer"].get("fast_dev_run"):
        raise InputError("trainer.fast_dev_run writes no summary: set a small trainer.max_steps")
    settings = {key: value for key, value in command.settings.items() if key != "format_version"}
    return Checked(settings, command.datamodule.fingerprint)


@dataclass(frozen=True)
class Trial:
    cell: Cell
    seed: int
    checked: Checked
    sweep_name: str
    out: Path
    tags: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.cell}, seed {self.seed}"

    @property
    def folder(self) -> Path:
        return self.out / "runs" / self.cell.name / f"seed_{self.seed}"

    @property
    def settings(self) -> dict[str, Any]:
        return self.checked.settings | {"seed_everything": self.seed, "name": f"{self.sweep_name}/{self.cell.name}"}

    @property
    def is_finished(self) -> bool:
        return all((self.folder / name).is_file() for name in (SUMMARY_FILE, _FINISHED_FILE))

    def result(self) -> dict[str, Any]:
        """The summary, and the seconds that the run took."""
        return read_summary(self.folder / SUMMARY_FILE) | {"seconds": self._record["seconds"]}

    def require_own_folder(self) -> None:
        """Refuse to take the work of other settings for this trial's."""
        if not (self.is_finished or self._has_checkpoint):
            return
        held, asked = (effective(settings) for settings in (read_config(str(self.folder / CONFIG_FILE)), self.settings))
        # A table may move, since its numbers are compared.
        if flags := [flag for flag in differing(held, asked) if flag != "data.path"]:
            was, now = (settings.get(flags[0], "unset") for settings in (held, asked))
            cause = f"with {flags[0]} {was}, and the sweep now asks for {now}"
        elif self.is_finished and self._record["fingerprint"] != self.checked.fingerprint:
            cause = f"on other numbers than {asked['data.path'] or 'the sweep'} now holds"
        else:
            return
        raise InputError(f"{shown_path(self.folder)} was trained {cause}: choose another --out, or remove that folder")

    def run(self) -> None:
        started = time.monotonic()
        self.folder.mkdir(parents=True, exist_ok=True)
        if not self._has_checkpoint:
            # TensorBoard would draw an abandoned start under the new one.
            for events in self.folder.glob("events.out.tfevents.*"):
                events.unlink()
        arguments = self.settings | ({"ckpt_path": str(self.folder)} if self._has_checkpoint else {})
        with (
            (self.folder / OUTPUT_FILE).open("a", buffering=1, encoding="utf-8") as output,
            redirect_stdout(output),
            redirect_stderr(output),
        ):
            try:
                fit_with([arguments], Extras(folder=self.folder, tags=self.tags))
            except Exception as error:
                print(error if isinstance(error, InputError | RunError) else traceback.format_exc())
                raise
            finally:
                # A Trainer and its module hold each other.
                gc.collect()
        record = {"seconds": round(time.monotonic() - started, 2), "fingerprint": self.checked.fingerprint}
        write_json({"format_version": FORMAT_VERSION, **record}, self.folder / _FINISHED_FILE)

    @property
    def _has_checkpoint(self) -> bool:
        return (self.folder / LAST_CHECKPOINT).is_file()

    @property
    def _record(self) -> dict[str, Any]:
        return read_summary(self.folder / _FINISHED_FILE)


def effective(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that bear on a result, by flag."""
    return {flag: value for flag, value in by_flag(settings).items() if flag not in _WITHOUT_EFFECT}
