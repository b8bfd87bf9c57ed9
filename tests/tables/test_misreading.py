"""Ordinary files that could be misread give the clean result, or a message that names the cause."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import SUPPORT
from openpyxl import Workbook

import vcc_lightning as vcc

CLEAN = pd.DataFrame([[3, 1, 0], [1, 4, 2], [2, 2, 7]], ["cheap", "fair", "dear"], ["low", "mid", "high"])
BODY = "cheap,3,1,0\nfair,1,4,2\ndear,2,2,7\n"
CELLS = [
    ["", *CLEAN.columns],
    *([label, *row] for label, row in zip(CLEAN.index, CLEAN.to_numpy().tolist(), strict=True)),
]
POINTS = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)).round(2), columns=["x", "y"])


@pytest.fixture
def solved(vcc_command):
    def solve(content, flags=""):
        if isinstance(content, str):
            Path("t.csv").write_text(content)
        return vcc_command(f"solve {'t.csv' if isinstance(content, str) else content} --json {flags}")

    return solve


def assert_clean(outcome):
    assert outcome.status == 0, outcome.err
    np.testing.assert_allclose(json.loads(outcome.out)["teacher_plan"], vcc.solve(CLEAN).teacher_plan, atol=1e-12)


def assert_refused(outcome, *words):
    assert outcome.status == 2 and all(word in outcome.err for word in words), outcome.err


def workbook(rows, change=lambda sheet: None):
    book = Workbook()
    for row in rows:
        book.active.append(row)
    change(book.active)
    book.save("t.xlsx")
    return Path("t.xlsx")


def points_of(path, **settings):
    data = vcc.PointsDataModule(path, holdout=0, **settings)
    data.setup("fit")
    return pd.DataFrame(next(iter(data.predict_dataloader())).numpy(), columns=data.coordinates)


@pytest.mark.parametrize(
    "header", ["2019,2020,2021", "9.99,19.99,49.99", "10,50,90", "0,1,2", "1,2,3", "2021,2020,2019"]
)
def test_a_header_of_numbers_is_not_read_as_weights(solved, header):
    named, bare = f"price,{header}\n{BODY}", f"{header}\n3,1,0\n1,4,2\n2,2,7\n"
    for content, labels in ((named, "both"), (bare, "columns")):
        assert_refused(solved(content), "--labels")
        assert_clean(solved(content, f"--labels {labels}"))


@pytest.mark.parametrize(
    "content",
    [
        f"price,10%,50%,90%\n{BODY}",
        "True/Predicted,0,1,2\n0,3,1,0\n1,1,4,2\n2,2,2,7\n",
        f"True/Predicted,cheap,fair,dear\n{BODY}",
        "word,low,mid,high,note\ncheap,3,1,0,\nfair,1,4,2,check this\ndear,2,2,7,\n",
        'word,low,mid,high\ncheap,3,1,0\nfair,1,4,2,"check this, later"\ndear,2,2,7\n',
        CLEAN.stack().rename_axis(["datum", "hypothesis"]).to_frame("weight").assign(note=["ask"] + [""] * 8).to_csv(),
    ],
)
def test_an_ordinary_file_gives_the_clean_result(solved, content):
    assert_clean(solved(content))


@pytest.mark.parametrize("name", ["All", "Row total", "Gesamt", "Σ"])
@pytest.mark.parametrize("side", ["top", "bottom", "left", "right"])
def test_totals_are_refused_under_any_name_and_on_any_side(solved, name, side):
    table = CLEAN.copy() if side in ("left", "right") else CLEAN.T
    table.insert(0 if side in ("left", "top") else 3, name, table.sum(axis=1))
    table = table if side in ("left", "right") else table.T
    assert_refused(solved(table.to_csv()), repr(name), "totals")
    with pytest.warns(UserWarning, match=f"{name!r} holds the totals"):
        vcc.solve(table)


def test_rounded_totals_and_means_are_refused_too(solved):
    shares = CLEAN / 22
    assert_refused(solved(shares.assign(All=shares.sum(axis=1)).round(3).to_csv()), "'All'")
    assert_refused(solved(CLEAN.assign(Mean=CLEAN.mean(axis=1)).round(2).to_csv()), "'Mean'")


def test_a_word_that_covers_two_others_is_no_total(solved):
    assert solved(",a,b\ndog,1,0\ncat,0,1\nanimal,1,1\n").status == 0


def test_the_command_says_in_one_line_how_it_read_the_file(solved):
    assert solved(f"Prices\n\nword,low,mid,high\n{BODY}# checked\n").err == (
        "Read 3 rows ('cheap', 'fair', 'dear') and 3 columns ('low', 'mid', 'high'), with their labels, from t.csv. "
        "Left out a comment in line 7; what stands above line 3.\n"
    )


def test_a_formula_that_was_never_calculated_is_refused_by_its_cell(solved):
    assert_refused(solved(workbook([*CELLS[:3], ["=A2", "=B2-1", "=C2+1", "=D3+5"]])), "cell A4", "never calculated")
    rows = [["x", "y", "z"], *([x, y, f"=A{row}*2"] for row, (x, y) in enumerate(POINTS.to_numpy(), 2))]
    with pytest.raises(ValueError, match="cell C2 is a formula"):
        points_of(workbook(rows))
    assert points_of(workbook(rows), columns=["x", "y"]).equals(POINTS)


def test_a_row_that_starts_with_a_spreadsheets_error_is_no_comment(solved):
    assert_refused(solved(f"word,low,mid,high\n{BODY}#DIV/0!,,,\n"), "line 5", "#DIV/0!")
    Path("t.csv").write_text(POINTS.to_csv(index=False) + "#REF!,\n")
    with pytest.raises(ValueError, match=r"line 32 .*#REF!"):
        points_of("t.csv")


def test_hidden_rows_and_columns_are_refused(solved):
    assert_refused(solved(workbook(CELLS, lambda s: s.row_dimensions.group(3, 3, hidden=True))), "hidden row", "row 3")
    assert_refused(solved(workbook(CELLS, lambda s: s.column_dimensions.group("C", hidden=True))), "'mid' is hidden")


def test_a_hidden_sheet_is_read_only_by_its_name(solved):
    def add_hidden(sheet):
        sheet.parent.copy_worksheet(sheet).sheet_state = "hidden"
        sheet.parent.worksheets[1]["B2"] = 9

    def hide(sheet):
        sheet.parent.create_sheet("Notes")["A1"] = "Nothing here"
        sheet.parent.active, sheet.sheet_state = 1, "hidden"

    assert_clean(outcome := solved(workbook(CELLS, add_hidden)))
    assert "every sheet but 'Sheet'" in outcome.err
    assert_refused(solved(workbook(CELLS, hide)), "hidden sheet", "t.xlsx:Sheet")
    assert_clean(solved(Path("t.xlsx:Sheet")))


@pytest.mark.parametrize(
    ("name", "numbers"),
    [("rownames", range(1, 31)), ("Unnamed: 0", range(30)), ("lfd", range(1, 31)), ("Customer ID", range(990, 0, -33))],
)
def test_row_numbers_are_left_out_aloud_unless_they_are_named(name, numbers, capsys):
    pd.concat([pd.Series(numbers, name=name), POINTS], axis=1).to_csv("t.csv", index=False)
    assert points_of("t.csv").equals(POINTS)
    assert f"{name!r}" in capsys.readouterr().out.partition("Left out")[2]
    assert points_of("t.csv", columns=[name, "x"])[name].tolist() == list(numbers)


@pytest.mark.parametrize("first", [True, False])
def test_a_row_of_totals_is_no_point(first):
    totals = POINTS.sum().round(2).to_frame("Summe").T
    pd.concat([totals, POINTS] if first else [POINTS, totals]).to_csv("t.csv")
    with pytest.raises(ValueError, match=f"line {2 if first else 32} holds the totals"):
        points_of("t.csv")


def test_a_mask_is_not_ignored():
    with pytest.raises(ValueError, match=r"lexicon\[2, 2\] is masked"):
        vcc.solve(np.ma.masked_equal(CLEAN.to_numpy(), 7))
    with pytest.raises(ValueError, match=r"hypothesis_prior\[1\] is masked"):
        vcc.rsa(CLEAN, hypothesis_prior=np.ma.masked_equal([1, 2, 3], 2))
    masked = np.ma.array(POINTS.to_numpy(), mask=np.arange(60).reshape(30, 2) == 1)
    assert np.array_equal(points_of(masked), POINTS[1:])


GAMES = "game,datum,hypothesis,weight\ng,glasses,one,1\ng,glasses,both,1\ng,hat,both,1\ng,face,one,1\ng,face,both,1\n"
CHOICES = "game,role,datum,hypothesis,count\ng,learner,glasses,one,45\ng,learner,glasses,both,15\n"
WITH_PRIOR = pd.DataFrame([line.split(",") for line in GAMES.split()]).assign(more=["NAME", 3, 1, 1, 3, 1])


@pytest.mark.parametrize(
    ("games", "choices", "words"),
    [
        (GAMES.replace("hat,both", "hat,Both"), CHOICES, "'Both' beside 'both'"),
        (GAMES.replace("hat,both", "hat,btoh"), CHOICES, "'btoh' beside 'both'"),
        (GAMES, CHOICES.replace("count", "responses"), "'responses' .* name it 'count'"),
        (WITH_PRIOR.to_csv(header=False, index=False).replace("NAME", "salience"), CHOICES, "'salience' .*_prior'"),
    ],
)
def test_a_misspelt_label_or_a_misnamed_column_of_an_experiment_is_named(games, choices, words):
    Path("games.csv").write_text(games)
    Path("choices.csv").write_text(choices)
    with pytest.warns(UserWarning) as caught:
        result = vcc.calibrate("games.csv", choices="choices.csv", bootstrap=0)
    assert pd.Series([str(warning.message) for warning in caught]).str.contains(words).any()
    assert result.inputs[0].startswith("Read 1 game in 5 rows from games.csv.")


def test_a_hypothesis_named_datum_survives_being_written(vcc_command):
    lexicon = CLEAN.rename(columns={"low": "datum", "mid": "größe"})
    lexicon.to_csv("t.csv")
    assert vcc_command("solve t.csv --out out").status == 0
    # The mark tells Excel the encoding.
    assert Path("out/teacher_plan.csv").read_bytes().startswith(",datum,größe,high".encode("utf-8-sig"))
    pd.testing.assert_frame_equal(pd.read_csv("out/teacher_plan.csv", index_col=0), vcc.solve(lexicon).teacher_plan)


def fit_on_attributes(vcc_command, path):
    return vcc_command(f"fit --config attributes --data.path {path} --trainer.fast_dev_run true")


def test_a_header_that_is_repeated_is_no_row_of_attributes(vcc_command):
    outcome = fit_on_attributes(vcc_command, SUPPORT.parent / "cases/files/attributes-two-headers.csv")
    assert outcome.status == 0 and "Read 4 rows" in outcome.out and "second header" in outcome.out


def test_whole_numbers_without_a_header_lose_no_row(vcc_command):
    outcome = fit_on_attributes(vcc_command, SUPPORT.parent / "cases/files/attributes-no-header.txt")
    assert outcome.status == 2 and "header" in outcome.err


def test_a_nul_is_named_with_its_line(vcc_command):
    Path("pets.csv").write_bytes(b"kind,mood\ncat,calm\ndog,cr\0oss\n" + b"hen,calm\n" * 5)
    outcome = fit_on_attributes(vcc_command, "pets.csv")
    assert outcome.status == 2 and "line 3" in outcome.err and "NUL" in outcome.err
