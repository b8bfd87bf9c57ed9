"""Embeddings, priors and pictures as people keep them."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import SMALL, SUPPORT
from PIL import Image
from safetensors.torch import save_file

import vcc_lightning as vcc

FILES = SUPPORT.parent / "cases/files"
VECTORS = torch.randn(8, 3, generator=torch.Generator().manual_seed(0)).bfloat16()
NUMBERS, WORDS = VECTORS.float().numpy(), [",", '"', "the", '"maybe', "#", "nan", "7", "no\u00a0break"]
LINES = "".join(f"{word} {' '.join(map(repr, row))} \n" for word, row in zip(WORDS, NUMBERS.tolist(), strict=True))
LISTS = pd.DataFrame({"word": WORDS, "length": [1, 1, 2, 2] * 2, "embedding": list(NUMBERS)})
WRITERS = {
    "a.npz": lambda path: np.savez(path, vectors=NUMBERS),
    "a.pt": lambda path: torch.save(VECTORS, path),
    "b.pt": lambda path: torch.save({"weight": VECTORS}, path),
    "a.safetensors": lambda path: save_file({"weight": VECTORS}, path),
    "a.parquet": lambda path: pd.DataFrame(NUMBERS, WORDS, list("abc")).to_parquet(path),
    "b.parquet": LISTS.to_parquet,
    "a.csv": lambda path: LISTS.assign(embedding=NUMBERS.tolist()).to_csv(path, index=False),
    "glove.txt": lambda path: path.write_text(LINES, "utf-8"),
    "a.vec": lambda path: path.write_text(f"8 3\n{LINES}", "utf-8"),
}


def read(source, **settings):
    data = vcc.PointsDataModule(source, holdout=0, **settings)
    return torch.cat(list(data.predict_dataloader())).numpy()


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_same_vectors(name):
    WRITERS[name](Path(name))
    np.testing.assert_array_equal(read(name), NUMBERS)


@pytest.mark.usefixtures("no_figures")
def test_words_and_lists_last_from_the_fit_to_the_predictions(vcc_command):
    Path("a.vec").write_text(LINES, "utf-8")
    for given, column in (
        ({"table": LISTS}, "word"),
        ({"data": {"path": "a.vec"}}, "label"),
        ({"table": VECTORS}, None),
    ):
        run = vcc.fit("points", **given, model=SMALL | {"vocabulary_size": 2}, trainer={"max_steps": 1})
        assert vcc_command(f"predict --ckpt_path {run.folder}").status == 0
        table = pd.read_csv(run.folder / "predictions.csv", keep_default_na=False, dtype={column: str})
        np.testing.assert_allclose(table.filter(like="q_"), run.teach(VECTORS).probs, atol=1e-5)
        assert column is None or table[column].tolist() == WORDS


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("a.npz", lambda path: np.savez(path, train=NUMBERS, test=NUMBERS), "'train', 'test'"),
        ("a.pt", lambda path: torch.save(torch.nn.Linear(2, 2), path), "Python objects"),
        ("a.bin", lambda path: path.write_bytes(b"8 3\nthe " + NUMBERS.tobytes()), "as .npy"),
        ("a.h5", lambda path: path.write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(200)), "as .npy"),
        ("a.vec", lambda path: path.write_text(f"9 3\n{LINES}", "utf-8"), "promises 9 words"),
        ("a.csv", lambda path: path.write_text('v\n"[1, 2]"\n"[1, 2, 3]"\n'), "column 'v'"),
        ("a.csv", lambda path: path.write_text('w,x,y\na,1,2\n"b,3,4\nc,5,6\nd",7,8\ne,9,1\n'), "line 3 has a quote"),
        ("a.txt", lambda path: shutil.copy(FILES / "points-quoted-words.txt", path), "has a quote"),
        ("a.data", lambda path: shutil.copy(FILES / "points-comment.data", path), "add a header"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(name, write, cause):
    write(Path(name))
    with pytest.raises(ValueError, match=cause):
        read(name)


@pytest.mark.parametrize(
    "content",
    [
        (FILES / "prior-columns.csv").read_text(),
        "PROBABILITY,NAME\n0.3,dusk\n0.2,dawn\n0.5,noon\n",
        "0.3,dusk\n0.2,dawn\n0.5,noon\n",
        "id,name,prior\n1,dusk,3\n2,dawn,2\n3,noon,5\n",
    ],
)
def test_a_prior_is_found_among_other_columns(content, vcc_command):
    Path("prior.csv").write_text(content)
    line = f"frontier {FILES}/beliefs.csv --epsilons 0.1 --json --observation_prior"
    found, typed = (json.loads(vcc_command(f"{line} {prior}").out)["loss"] for prior in ("prior.csv", "2,5,3"))
    assert found == pytest.approx(typed)


def test_columns_are_found_in_any_letter_case(vcc_command):
    Path("t.csv").write_text("WORD,MEANING,X,Y\na,p,1,2\nb,q,3,5\n")
    assert read("t.csv", columns=["y", "x"]).tolist() == [[2, 1], [5, 3]]
    assert vcc_command("solve t.csv --long word meaning x").status == 0


@pytest.mark.usefixtures("no_figures")
def test_full_width_digits_are_the_same_values():
    table = pd.DataFrame({"a": ["1", "２", "2", "１"], "b": list("xyxy")})
    run = vcc.fit("attributes", table=table, trainer={"max_steps": 1})
    assert run.attribute_values[0] == ["1", "2"] and torch.equal(
        *(run.teach([[a, "x"]]).base_dist.probs for a in "2２")
    )


@pytest.mark.parametrize(("name", "pixels"), [("picture-white-is-zero.tif", [1, 0]), ("picture-12-bit.tif", [0, 1])])
def test_deep_tiffs_run_from_black_to_white(name, pixels):
    Path("pictures").mkdir()
    shutil.copy(FILES / name, "pictures")
    assert read("pictures").ravel()[[0, -1]].tolist() == pixels


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["tiff", "gif"])
def test_a_stack_that_is_cut_off_is_named(kind):
    first, *others = map(
        Image.fromarray, pages := np.random.default_rng(0).integers(255, size=(6, 16, 16), dtype=np.uint8)
    )
    first.save(content := io.BytesIO(), kind, save_all=True, append_images=others)
    (file := Path("pictures", f"stack.{kind}")).parent.mkdir()
    file.write_bytes(content.getvalue())
    np.testing.assert_allclose(read("pictures")[:, 0], pages / 255, atol=1e-6)
    for share in (0.05, 0.35, 0.52, 0.9):
        file.write_bytes(content.getvalue()[: int(share * content.tell())])
        with pytest.raises(ValueError, match=file.name):
            read("pictures")


def test_a_mistyped_exif_tag_does_not_keep_a_photo_from_being_turned():
    exif = Image.Exif()
    exif.update({274: 6, 271: "maker"})
    # The maker's text is filed under the tag of a resolution, which is a fraction.
    mistyped = exif.tobytes().replace((271).to_bytes(2, "big"), (282).to_bytes(2, "big"))
    Path("pictures").mkdir()
    Image.new("L", (8, 4)).save("pictures/a.jpg", exif=mistyped)
    assert read("pictures").shape == (1, 1, 8, 4)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--config referential --model.channel.end_probability 0.3", "does not go with"),
        ("--config tokeniser --model.channel.vocabulary_size '[4,4]'", "vocabulary_size"),
        ("--config triples --model.vocabulary_size '[4,4]'", "vocabulary_size"),
        ("--data.marginal.weights '[1]'", "weights"),
        ("--model.optimizer SGD --model.optimizer.lr -1", "learning rate"),
        ("--trainer.callbacks EarlyStopping --trainer.callbacks.monitor a --trainer.callbacks.mode up", "mode"),
    ],
)
def test_a_constructors_refusal_is_one_line(flags, cause, vcc_command):
    outcome = vcc_command(f"fit {flags}")
    assert outcome.status == 2 and cause in outcome.err and outcome.err.count("\n") == 1 and not Path("logs").exists()
