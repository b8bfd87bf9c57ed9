"""A study is a list of trials. This runs them, resumes those that were stopped, and guards the study's folder."""

import gc
import json
import sys
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from vcc_lightning._utils.files import (
    FORMAT_VERSION,
    display_path,
    locked,
    require_known_format,
    require_writable,
    write_json,
)
from vcc_lightning._utils.terminal import ProgressDisplay, format_duration
from vcc_lightning.callbacks.summary import SUMMARY_FILE, read_summary
from vcc_lightning.errors import InputError, RunError, Stopped, pluralize
from vcc_lightning.runs.api import fit_with
from vcc_lightning.runs.commands import FitOptions
from vcc_lightning.runs.configs import flatten_settings, read_config, versions
from vcc_lightning.storage.checkpoints import LAST_CHECKPOINT
from vcc_lightning.studies.workers import Failure, Workers

OUTPUT_FILE = "output.txt"
INTERRUPTED = "interrupted. The same command picks up where it stopped"
# Written last, since a run draws and logs after its summary.
_FINISHED_FILE = "finished.json"
_STUDY_FILE, _SOURCES_FILE = "study.json", "sources.json"
_WITHOUT_EFFECT = ("format_version", "name", "trainer.default_root_dir")
_LOG_SECONDS = 60
# The trials' expected times count as this much evidence of the machine's speed.
_PRIOR_SECONDS = 30


@dataclass(frozen=True)
class Trial:
    """One run of a study: settings in, a run's folder out.

    Attributes:
        name: What messages call it.
        configs: The settings for `vcc fit`. Later ones win.
        folder: Where the run goes.
        labels: Its place in the study, such as its value on each axis of a grid.
        outputs: The files, besides the summary, that a finished run has.
        tags: More columns for TensorBoard's HParams page.
        expected_steps: A guess, which only the estimate of the time uses.
        expected_seconds: The same, for two cores.
        sources: The checksum of each of the user's modules that the settings name.
    """

    name: str
    configs: Sequence[dict[str, Any]]
    folder: Path
    labels: Mapping[str, Any]
    outputs: Sequence[str] = (_FINISHED_FILE,)
    tags: Mapping[str, Any] = field(default_factory=dict)
    expected_steps: float = 1
    expected_seconds: float = 1
    sources: Mapping[str, str] = field(default_factory=dict)

    @property
    def flags(self) -> dict[str, Any]:
        """The settings that bear on the result, by flag."""
        return {flag: value for config in self.configs for flag, value in effective_settings(config).items()}

    @property
    def is_finished(self) -> bool:
        return all((self.folder / name).is_file() for name in (SUMMARY_FILE, *self.outputs))

    @property
    def has_checkpoint(self) -> bool:
        return (self.folder / LAST_CHECKPOINT).is_file()

    def summary(self) -> dict[str, Any]:
        return read_summary(self.folder / SUMMARY_FILE)

    def record(self) -> dict[str, Any]:
        """The `seconds` that a finished run took, and the `fingerprint` of its table."""
        return read_summary(self.folder / _FINISHED_FILE)

    def changed_sources(self) -> list[str]:
        """The user's modules whose source is no longer the one that the run began with."""
        path = self.folder / _SOURCES_FILE
        began = read_summary(path)["sources"] if path.is_file() else {}
        return [name for name, checksum in self.sources.items() if began.get(name, checksum) != checksum]

    def run(self, callbacks: Sequence[Callback] = ()) -> None:
        """Train, from the checkpoint if there is one. What the run prints goes to output.txt in its folder."""
        started = time.monotonic()
        self.folder.mkdir(parents=True, exist_ok=True)
        if not self.has_checkpoint:
            # TensorBoard would draw an abandoned start under the new one.
            for events in self.folder.glob("events.out.tfevents.*"):
                events.unlink()
            if self.sources:
                write_json({"format_version": FORMAT_VERSION, "sources": self.sources}, self.folder / _SOURCES_FILE)
        configs = [*self.configs, {"ckpt_path": str(self.folder)} if self.has_checkpoint else {}]
        options = FitOptions(callbacks=callbacks, folder=self.folder, tags=self.tags)
        with (
            (self.folder / OUTPUT_FILE).open("a", buffering=1, encoding="utf-8") as output,
            redirect_stdout(output),
            redirect_stderr(output),
        ):
            try:
                fingerprint = fit_with(configs, options).datamodule.fingerprint
            except Exception as error:
                print(error if isinstance(error, InputError | RunError) else traceback.format_exc())
                raise
            finally:
                # A Trainer and its module hold each other, and with them a whole ensemble.
                gc.collect()
        record = {"seconds": round(time.monotonic() - started, 2), "fingerprint": fingerprint}
        write_json({"format_version": FORMAT_VERSION, **record}, self.folder / _FINISHED_FILE)


def preset_trial(name: str, preset: str, recipe: str, root: Path, settings: dict[str, Any], **fields: Any) -> Trial:
    """A trial of `preset` under `recipe` with more `settings`, in the newest of the folders `root/name/version_N`."""
    attempts = versions(root / name)
    folder = attempts[max(attempts)] if attempts else root / name / "version_0"
    place = {"name": name, "trainer": {"default_root_dir": str(root), "enable_progress_bar": False}}
    config = read_config(f"paper/{preset}" if recipe == "paper" else preset)
    return Trial(name, [config, settings, place], folder, **fields)


def effective_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Nested `settings` by flag, without those that cannot change a result."""
    return {flag: value for flag, value in flatten_settings(settings).items() if flag not in _WITHOUT_EFFECT}


def run_trials(
    trials: Sequence[Trial], out: Path, workers: Workers | None = None
) -> Iterator[tuple[Trial, Failure | None]]:
    """Run the unfinished `trials` of the study in `out`, and yield each as it ends, with its Failure if it had one.

    Without `workers` they run one after another in this process. A signal raises RunError once the runs are saved.
    """
    waiting = [trial for trial in trials if not trial.is_finished]
    earlier = f", of which {len(trials) - len(waiting):,} finished earlier" if len(waiting) < len(trials) else ""
    print(f"{pluralize(len(trials), 'run')} in {display_path(out)}{earlier}.", flush=True)
    with ProgressDisplay(sys.stderr) as display:
        yield from _run_in_workers(waiting, workers, display) if workers else _run_in_turn(waiting, display)


def _run_in_workers(
    trials: Sequence[Trial], workers: Workers, display: ProgressDisplay
) -> Iterator[tuple[Trial, Failure | None]]:
    started = time.monotonic()
    display.update(f"Training {min(len(workers), len(trials))} at a time", 0, log=bool(trials))
    for done, outcome in enumerate(workers.map(Trial.run, trials), 1):
        yield outcome
        # The runs that are under way are about half done.
        progressed = min(done + (len(workers) - 1) / 2, len(trials))
        left = format_duration((time.monotonic() - started) * (len(trials) / progressed - 1))
        estimate = f": about {left} left" if len(workers) <= done < len(trials) else ""
        display.update(f"{done:,} of {len(trials):,} runs done{estimate}", done / len(trials), log=True)
    if workers.is_stopping:
        raise RunError(INTERRUPTED)


def _run_in_turn(trials: Sequence[Trial], display: ProgressDisplay) -> Iterator[tuple[Trial, Failure | None]]:
    progress = _TimeLeft(trials, display)
    for position, trial in enumerate(trials):
        progress.begin(position)
        try:
            trial.run([progress])
        except (KeyboardInterrupt, Stopped) as error:
            raise RunError(INTERRUPTED) from error
        except RunError as error:
            yield trial, Failure(str(error))
        else:
            yield trial, None


class _TimeLeft(Callback):
    """Shows the step and the time left, for trials that run in turn."""

    def __init__(self, trials: Sequence[Trial], display: ProgressDisplay) -> None:
        self._trials, self._display = trials, display
        self._resumed_seconds, self._started = 0.0, time.monotonic()

    def begin(self, position: int) -> None:
        self._position, self._next_line = position, 0.0
        self._show(0)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        trial = self._trials[self._position]
        self._resumed_seconds += trial.expected_seconds * min(trainer.global_step / trial.expected_steps, 1)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._show(trainer.global_step)

    def _show(self, step: int) -> None:
        now, trial = time.monotonic(), self._trials[self._position]
        seconds = [each.expected_seconds for each in self._trials]
        done = sum(seconds[: self._position]) + min(step / trial.expected_steps, 0.99) * trial.expected_seconds
        pace = (now - self._started + _PRIOR_SECONDS) / (max(done - self._resumed_seconds, 0) + _PRIOR_SECONDS)
        where = f"run {self._position + 1} of {len(seconds)}, {trial.name}" + (f", step {step:,}" if step else "")
        if is_due := now >= self._next_line:
            self._next_line = now + _LOG_SECONDS
        left = format_duration(pace * (sum(seconds) - done))
        self._display.update(f"{where}: about {left} left", done / sum(seconds), log=is_due)


@contextmanager
def claimed_folder(out: Path, study: dict[str, Any]) -> Iterator[None]:
    """Make `out` the folder of `study`, unless it holds anything else, and keep other commands out of it."""
    require_free(out, study)
    if not (out / _STUDY_FILE).is_file():
        write_json({"format_version": FORMAT_VERSION, **study}, out / _STUDY_FILE)
    with locked(out, "wait for it, or choose another --out"):
        yield


def require_free(out: Path, study: dict[str, Any]) -> None:
    """Refuse a folder that holds anything but `study`. Nothing is written."""
    require_writable(out)
    marker = out / _STUDY_FILE
    if not marker.is_file():
        # Hidden files are a file manager's, or what a killed write left.
        if out.is_dir() and any(not path.name.startswith(".") for path in out.iterdir()):
            raise InputError(f"{out} is not empty, and is not a study's folder: choose another --out")
        return
    try:
        found = dict(json.loads(marker.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot read {marker}, so {out} is left alone: choose another --out") from error
    require_known_format(found.pop("format_version", None), marker)
    if found != study:
        held = ", ".join(f"{name} {value}" for name, value in found.items())
        raise InputError(f"{out} holds a different study ({held}): choose another --out")
