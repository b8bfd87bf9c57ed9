"""What a stored file may make the package do, and which files a command may replace."""

import json
import signal
from pathlib import Path

import fsspec
import pytest
import torch
import yaml
from helpers import SMALL, checkpoint_of, files_in
from own_classes import Erasure
from parts import IGNORED, ROWS, after_step, fitted, loader, small_module, trainer

import vcc_lightning as vcc

pytestmark = [pytest.mark.filterwarnings(IGNORED)]
MAKES_A_FOLDER = {"class_path": "os.mkdir", "dict_kwargs": {"path": "made"}}
WRITES_A_FILE = {"class_path": "logging.FileHandler", "init_args": {"filename": "made"}}


def small_run():
    return vcc.fit("points", table=ROWS.numpy(), model=SMALL, trainer={"max_steps": 2})


@pytest.mark.usefixtures("no_figures")
def test_only_subclasses_of_the_expected_base_are_built(vcc_command):
    folder = small_run().folder
    nested = {"class_path": "vcc_lightning.MLPTeacher", "init_args": {"depth": WRITES_A_FILE}}
    places = [("hyper_parameters", name) for name in ("teacher", "optimizer", "lr_scheduler", "channel", "likelihood")]
    places += [("settings", "model", "learner"), ("settings", "data", "marginal")]
    places += [("settings", "trainer", name) for name in ("callbacks", "logger", "plugins")]
    for *outer, name in places:
        for named in (MAKES_A_FOLDER, WRITES_A_FILE, [WRITES_A_FILE], nested):
            own = checkpoint = checkpoint_of(folder)
            for key in outer:
                own = own[key]
            own[name] = named
            torch.save(checkpoint, "changed.ckpt")
            for load in (vcc.load, vcc.CommunicationModule.load_from_checkpoint):
                with pytest.raises(ValueError, match="not a subclass of"):
                    load("changed.ckpt")
    settings = yaml.safe_load((folder / "config.yaml").read_text())
    settings["model"]["teacher"] = "os.mkdir"
    Path("changed.yaml").write_text(yaml.safe_dump(settings))
    assert "not a subclass of Teacher" in vcc_command("fit --config changed.yaml").err and not Path("made").exists()


@pytest.mark.usefixtures("no_figures")
def test_predictions_for_other_data_have_a_file_of_their_own(vcc_command):
    folder = small_run().folder
    for name, rows in (("a", ROWS[:5]), ("b", ROWS[5:12])):
        Path(name).mkdir()
        Path(name, "new.csv").write_text("0,1\n" + "\n".join(f"{x},{y}" for x, y in rows.tolist()))
    for flags in ("", "--data.path a/new.csv", "--data.path b/new.csv"):
        assert vcc_command(f"predict --ckpt_path {folder} {flags}").status == 0
    lengths = {path.name: len(path.read_text().splitlines()) - 1 for path in folder.glob("predictions*.csv")}
    assert lengths["predictions.csv"] == 150 and sorted(lengths.values()) == [5, 7, 150]


@pytest.mark.parametrize(("command", "name"), [("solve", "teacher.csv"), ("teach --target hatted", "rounds.csv")])
def test_out_replaces_only_what_an_earlier_command_wrote(command, name, vcc_command):
    assert [vcc_command(f"{command} --out out").status for _ in range(2)] == [0, 0]
    Path("mine").mkdir()
    for folder in ("out", "mine"):
        Path(folder, name).write_text("my own work")
        before, outcome = files_in(folder), vcc_command(f"{command} --out {folder}")
        assert outcome.status == 2 and name in outcome.err and files_in(folder) == before


def test_callbacks_write_to_a_url():
    module, callbacks = small_module(), [vcc.Summary(), vcc.CodeFigure(), vcc.SafeStop()]
    stop = after_step(3, lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(RuntimeError, match=r"memory://run/checkpoints/last\.ckpt"):
        trainer(max_steps=9, default_root_dir="memory://run", callbacks=[stop, *callbacks]).fit(module, loader())
    loaded = vcc.CommunicationModule.load_from_checkpoint("memory://run/checkpoints/last.ckpt")
    assert torch.equal(loaded(ROWS).probs, module(ROWS).probs)
    trainer(max_steps=2, default_root_dir="memory://run", callbacks=callbacks).fit(module, loader())
    files = fsspec.filesystem("memory")
    assert json.loads(files.cat("run/summary.json"))["steps"] == 2 and files.cat("run/code.png")[1:4] == b"PNG"
    assert not list(Path().iterdir())


def test_a_channels_attribute_that_was_set_later_is_stored():
    early = Erasure(3, 0.1)
    early.chance = 0.5
    later = after_step(1, lambda _, module: setattr(module.channel, "chance", 0.25))
    for callbacks, chance in (([], 0.5), ([later], 0.25)):
        _, path = fitted(small_module(vocabulary_size=None, channel=early), max_steps=2, callbacks=callbacks)
        assert vcc.CommunicationModule.load_from_checkpoint(path).channel.chance == chance
    with pytest.raises(ValueError, match=r"Erasure\.chance was set after construction"):
        vcc.fit("gaussian3", model={"channel": early})
