"""Hypotheses with a shape, from folders, arrays and loaders, and the Bernoulli likelihood."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from parts import IGNORED, fitted, small_module, trainer
from PIL import Image
from scipy.special import logsumexp
from torch.utils.data import DataLoader, TensorDataset

import vcc_lightning as vcc

pytestmark = pytest.mark.filterwarnings(IGNORED)
_rng = np.random.default_rng(0)
KINDS = np.arange(240) % 3
PATTERNS = np.where(_rng.random((3, 1, 5, 6)) < 0.5, 0.1, 0.9)
BITS = (_rng.random((240, 1, 5, 6)) < PATTERNS[KINDS]).astype(np.float32)
NARROW = {"channels": 4, "width": 16}
CONV = {"teacher": partial(vcc.ConvTeacher, **NARROW), "learner": partial(vcc.ConvLearner, **NARROW)}


def write(name, pixels, **options):
    Path("in", name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(Path("in", name), **options)


def read(path="in"):
    return torch.cat(list(vcc.PointsDataModule(path, holdout=0).predict_dataloader())).numpy()


def test_images_read_alike_however_they_are_saved(capsys):
    pixels = _rng.integers(256, size=(4, 6), dtype=np.uint8)
    pixels[0, 0] = 255
    turned = Image.Exif()
    turned[0x0112] = 6
    write("a.png", pixels)
    write("b/c.BMP", pixels)
    write("d.png", pixels.astype(np.uint16) * 257)
    write("e.png", np.rot90(pixels), exif=turned)
    write("f.png", np.dstack([np.where(pixels == 255, 0, pixels), np.where(pixels == 255, 0, 255)]).astype(np.uint8))
    for name in ("notes.txt", "._a.png"):
        Path("in", name).write_text("no image")
    np.testing.assert_allclose(read(), np.broadcast_to(pixels / 255, (5, 1, 4, 6)), atol=1e-6)
    assert capsys.readouterr().out == "Read 5 images of 1 × 4 × 6 from in. Left out 1 other file.\n"
    write("g.png", np.dstack([pixels] * 3))
    np.testing.assert_allclose(read(), np.broadcast_to(pixels / 255, (6, 3, 4, 6)), atol=1e-6)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda: write("b.png", np.zeros((9, 8), np.uint8)), r"b\.png is 8 × 9 pixels, but in.a\.png is 8 × 8"),
        (lambda: Path("in/b.png").write_bytes(Path("in/a.png").read_bytes()[:60]), r"cannot read the image in.b\.png"),
        (lambda: Path("in/b.jpg").write_text("no image"), r"cannot read the image in.b\.jpg"),
        (lambda: write("b.png", np.zeros((1001, 1000), np.uint8)), "the limit is 1,000,000"),
        (lambda: Path("in/a.png").unlink(), "a folder without images"),
    ],
)
def test_a_bad_image_is_named(spoil, cause):
    write("a.png", _rng.integers(256, size=(8, 8), dtype=np.uint8))
    spoil()
    with pytest.raises(ValueError, match=cause):
        read()


def test_a_batch_of_a_large_folder_reads_only_its_own_files(monkeypatch):
    monkeypatch.setattr("vcc_lightning.datamodules.points._MOST_RESIDENT_ENTRIES", 100)
    for number in range(30):
        write(f"{number}.png", np.full((4, 4), number, np.uint8))
    data, opened, open_image = vcc.PointsDataModule("in", batch_size=5, holdout=0), [], Image.open
    data.setup("fit")
    monkeypatch.setattr(Image, "open", lambda file: opened.append(file) or open_image(file))
    assert next(iter(data.train_dataloader())).shape == (5, 1, 4, 4) and len(opened) == 5


@pytest.mark.parametrize(
    ("images", "model", "cause"),
    [
        (255 * BITS, {"likelihood": "bernoulli"}, "from 0 to 255: divide them by 255"),
        (BITS * [0, 1, 1, 1, 1, 1], {}, "5 pixels that never vary"),
        (np.where(KINDS[:, None, None, None] == 2, np.nan, BITS), {}, r"the array\[2\] has a value that is NaN"),
        (BITS.transpose(0, 2, 3, 1), {"teacher": vcc.ConvTeacher}, "channels last"),
    ],
)
def test_arrays_that_cannot_be_trained_on_are_refused(images, model, cause):
    with pytest.raises(ValueError, match=cause):
        vcc.fit(table=images, model={"data_dimension": 2, **model})


def test_the_digits_name_their_extra(vcc_command, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    assert "pip install scikit-learn" in vcc_command("fit --config digits").err


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 7, 10), (28, 28), (1, 1, 5)])
@pytest.mark.parametrize("family", ["bernoulli", "diagonal", "spherical"])
def test_convolutional_agents_take_any_size(shape, family):
    belief = vcc.ConvLearner(3, shape, family, **NARROW)(torch.arange(3))
    assert belief.event_shape == shape and vcc.ConvTeacher(shape, 4, **NARROW)(belief.sample()).probs.shape == (3, 4)


def test_symbols_find_a_bernoulli_mixture_and_draw_it():
    summary, figure = vcc.Summary(), vcc.CodeFigure()
    module = small_module(likelihood="bernoulli", teacher=vcc.ConvTeacher, learner=vcc.ConvLearner)
    trainer(max_steps=300, callbacks=[summary, figure]).fit(
        module, vcc.PointsDataModule(BITS, holdout=0, batch_size=120)
    )
    means = np.stack([BITS[kind == KINDS].mean(0) for kind in range(3)])
    log_joint = np.log(np.where(BITS[:, None] > 0, means, 1 - means)).sum((2, 3, 4)) - np.log(3)
    for name in ("loss", "best_classes_loss"):
        assert summary.values[name] == pytest.approx(-logsumexp(log_joint, 1).mean(), abs=0.02)
    heard = module.infer(module.teach(BITS[:3]).probs.argmax(1)).mean
    np.testing.assert_allclose(heard, means, atol=0.03)
    assert figure.path.is_file()


@pytest.mark.parametrize("data", [{}, {"vocabulary_size": None, "data_dimension": 2}])
def test_a_gaussian_on_images_from_a_loader_is_in_their_own_units(data):
    images = torch.tensor(100 + 50 * PATTERNS[KINDS] + _rng.normal(size=BITS.shape)).float()
    batches = DataLoader(TensorDataset(images, torch.tensor(KINDS)), 60, shuffle=True)
    _, path = fitted(small_module(**CONV, **data, covariance="spherical"), batches, max_steps=200)
    module = vcc.CommunicationModule.load_from_checkpoint(path)
    assert (module.infer(module(images).mode).mean - images).abs().mean() < 5
    with pytest.raises(ValueError, match=r"shape \[N, 1, 5, 6\]"):
        module.teach(images.transpose(2, 3))


def test_a_run_keeps_its_array_and_predicts_a_folder_by_file(vcc_command):
    run = vcc.fit("digits", table=BITS, model={"teacher": NARROW, "learner": NARROW}, trainer={"max_steps": 20})
    assert np.array_equal(np.load(run.folder / "table.npy"), BITS) and (run.folder / "code.png").is_file()
    assert vcc.fit(ckpt_path=run, trainer={"max_steps": 22}).summary["steps"] == 22
    for name, image in zip(("=a.png", "b.png"), BITS, strict=False):
        write(name, (255 * image[0]).astype(np.uint8))
    assert vcc_command(f"predict --ckpt_path {run.folder} --data.path in --out p.csv").status == 0
    written = pd.read_csv("p.csv")
    assert written["file"].tolist() == ["'=a.png", "b.png"]
    np.testing.assert_allclose(written.filter(like="mean_"), vcc.load(run).teach(BITS[:2]).mean, atol=1e-5)
