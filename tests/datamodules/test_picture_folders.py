"""Folders as users have them. No picture may be left out or changed in silence."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import SUPPORT, files_in, signal_at
from PIL import Image

import vcc_lightning as vcc

FILES = SUPPORT.parent / "cases/files"
FIT = "fit --config digits --model.teacher.channels 2 --model.learner.channels 2 --trainer.max_steps 4 --data.holdout 0"


def read(path="in", **settings):
    return torch.cat(list(vcc.PointsDataModule(path, holdout=0, **settings).predict_dataloader())).numpy()


def read_file(name):
    Path("in").mkdir()
    shutil.copy(FILES / name, "in")
    return read()


def write(folder, count=6, shape=(8, 8)):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(count, *shape), dtype=np.uint8)):
        Image.fromarray(pixels).save(Path(folder, f"{number}.png"))


@pytest.mark.parametrize(("name", "mean"), [("picture-10-bit.pgm", 0.5063), ("picture-16-bit-key.png", 0.5571)])
def test_deep_pictures_keep_their_values(name, mean):
    pictures = read_file(name)
    assert pictures.shape[:2] == (1, 1) and pictures.mean() == pytest.approx(mean, abs=1e-4)


def test_a_grey_gif_has_one_channel():
    assert read_file("picture-grey.gif").shape[1] == 1


def test_a_tiff_on_its_side_is_turned_upright():
    picture = read_file("picture-turned.tif")[0, 0]
    assert picture.shape == (8, 6) and 255 * picture[0] == pytest.approx([200, 160, 120, 80, 40, 0])


def test_each_page_of_a_stack_is_a_picture(capsys):
    assert (
        len(np.unique(read_file("picture-stack.tif"), axis=0)) == 5 and "picture-stack.tif" in capsys.readouterr().out
    )


def test_links_are_followed_and_a_broken_one_is_named(capsys):
    write("in/own")
    write("elsewhere")
    Path("in/linked").symlink_to("../elsewhere")
    Path("in/own/up").symlink_to("..")
    assert len(read()) == 12 and "1 circular link" in capsys.readouterr().out
    Path("in/gone.png").symlink_to("nowhere.png")
    with pytest.raises(ValueError, match=r"gone\.png is a link to nowhere\.png"):
        read()


def test_a_size_resizes_and_keeps_the_middle():
    write("in", 1, (40, 20))
    Image.fromarray(np.repeat([[0, 200, 0]], 60, 1).repeat(60, 0).astype(np.uint8)).save("in/wide.png")
    pictures = read(image_size=6)
    assert pictures.shape == (2, 1, 6, 6) and pictures[1, 0, :, 1:-1] == pytest.approx(200 / 255)


def test_a_run_inside_its_own_folder_of_pictures_resumes(vcc_command, monkeypatch):
    write("photos")
    monkeypatch.chdir("photos")
    assert vcc_command(f"{FIT} --data.path .").status == 0 and Path("logs/digits/version_0/code.png").is_file()
    assert vcc_command(f"{FIT} --data.path . {signal_at(2)}").status == 1
    assert vcc_command("fit --ckpt_path logs/digits/version_1").summary["scored_points"] == 6


@pytest.mark.usefixtures("no_figures")
def test_predict_takes_grey_pictures_and_any_name_and_overwrites_no_picture(vcc_command):
    write("photos", shape=(8, 8, 3))
    write("grey", 2)
    Path("grey/1.png").rename(os.fsdecode(b"grey/caf\xe9.png"))
    line, before = f"predict --ckpt_path {vcc_command(f'{FIT} --data.path photos').folder}", files_in("photos")
    assert vcc_command(f"{line} --out photos/1.png").status == 2 and files_in("photos") == before
    assert vcc_command(f"{line} --data.path grey --out p.csv").status == 0
    assert pd.read_csv("p.csv")["file"].tolist() == ["0.png", r"caf\xe9.png"]


@pytest.mark.usefixtures("no_figures")
def test_a_run_that_saw_no_links_and_no_later_pages_still_resumes(vcc_command):
    write("photos")
    write("elsewhere")
    (first := Image.open("photos/0.png")).save("photos/stack.tif")
    assert vcc_command(f"{FIT} --data.path photos {signal_at(2)}").status == 1
    # To release 68f6381, the folder was the same with these.
    first.save("photos/stack.tif", save_all=True, append_images=[Image.open("photos/1.png")])
    Path("photos/linked").symlink_to("../elsewhere")
    Path("photos/gone.png").symlink_to("nowhere.png")
    assert vcc_command("fit --ckpt_path logs/digits/version_0").summary["scored_points"] == 7
