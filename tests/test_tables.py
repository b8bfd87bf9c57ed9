from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from vcc_lightning.errors import InputError
from vcc_lightning.tables.points import select_points
from vcc_lightning.tables.reading import as_table, read_table
from vcc_lightning.tables.writing import write_csv

CLEAN = "name,größe,mass\na,1.5,-0.06\nb,NA,2\nc,3.25,4e3\n"
FORMS = {
    "clean": CLEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "bare cr": CLEAN.replace("\n", "\r").encode(),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").encode(),
    "blank rows": ("\n" + CLEAN.replace("\n", "\n\n,,\n")).encode(),
    "spaces": CLEAN.replace(",", " , ").encode(),
    "row names": '"","größe","mass"\n"1",1.5,-.06\n"2",NA,2\n"3",3.25,4000\n'.encode(),
}


def points_of(content, columns=None):
    Path("t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return select_points(read_table(Path("t.csv")), columns)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_as_the_clean_file(form):
    points = points_of(FORMS[form])
    assert (points.columns, points.dropped, points.rows.tolist()) == (["größe", "mass"], 1, [0, 2])
    assert points.values.tolist() == [[1.5, -0.06], [3.25, 4000]]


def test_a_row_with_every_value_missing_is_counted():
    points = points_of("x,y\n1,2\nNA,NA\n3,4\n")
    assert (points.dropped, points.rows.tolist()) == (1, [0, 2])


def test_npy_columns_are_named_by_position():
    np.save("t.npy", np.arange(6).reshape(3, 2))
    assert select_points(read_table(Path("t.npy")), ["1"]).values.tolist() == [[1], [3], [5]]


def test_only_numbers_are_taken_from_a_frame():
    frame = pd.DataFrame(
        {
            2020: pd.array([1, None, 3], dtype="Int64"),
            "flag": [True, False, True],
            "day": pd.date_range("2020-01-01", periods=3),
            "level": pd.Categorical([1, 2, 1]),
        }
    )
    points = select_points(as_table(frame), None)
    assert (points.columns, points.values.tolist(), points.dropped) == (["2020"], [[1], [3]], 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "t.csv has no rows"),
        ("x,y\n", "t.csv has no rows"),
        ("x,y\n1,2\n\n3,oops\n5,6\n", "t.csv, line 4, column 'y': 'oops' is not a number"),
        ("x;y\n1,5;2\n2,5;3\nabc;4\n", "line 4, column 'x': 'abc' is not a number"),
        ('x,y\n"1,234",2\n"2,345",3\n', "line 2, column 'x': '1,234' is not a number"),
        ("x\ty\n1,234\t2\n2,345\t3\n", "line 2, column 'x': '1,234' is not a number"),
        ("x,y\n1,2\n3,inf\n", "line 3, column 'y': the value is infinite"),
        ("x,y\n1,2\n3,4,5\n", "line 3"),
        ("My title\nx,y\n1,2\n3,4\n", "the first line must name every column"),
        ("My title,,\nx,y,z\n1,2,3\n", "line 1 has no name for column 2"),
        ("1.5,2\n3,4\n", "the first line of t.csv holds numbers"),
        ("x,x\n1,2\n", "more than one column named 'x'"),
        ("x,y\na,b\n", "no numeric column"),
        ("x,y\n1,\n,2\n", "no row with a value in each of x, y"),
        (b"PK\x03\x04\x00\x00", "not a text table"),
    ],
)
def test_what_cannot_be_read_is_named(content, message):
    with pytest.raises(InputError, match=message):
        points_of(content)


def test_written_labels_stay_text_and_numbers_keep_every_digit():
    frame = pd.DataFrame({"=1+1": [0.1 + 0.2, -1 / 3], "note": ["@cell", "plain"], "as text": ["-2.5", "+1"]})
    write_csv(frame, Path("out.csv"))
    assert Path("out.csv").read_text().splitlines()[:2] == ["'=1+1,note,as text", "0.30000000000000004,'@cell,-2.5"]
    assert select_points(read_table(Path("out.csv")), ["=1+1"]).values[:, 0].tolist() == [0.1 + 0.2, -1 / 3]


def test_random_numbers_survive_writing_and_reading():
    values = np.random.default_rng(0).lognormal(sigma=10, size=(2_000, 2))
    write_csv(pd.DataFrame(values), Path("out.csv"))
    assert np.array_equal(select_points(read_table(Path("out.csv")), None).values, values)
