from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from forms import FORMS, saved

from vcc_lightning.errors import InputError
from vcc_lightning.tables.cells import MOST_BYTES
from vcc_lightning.tables.doubts import refuse_doubts
from vcc_lightning.tables.points import select_points
from vcc_lightning.tables.reading import as_table, read_table
from vcc_lightning.tables.writing import write_csv

POINTS = [["name", "größe", "mass"], ["a", 1.5, -0.06], ["b", None, 2], ["c", 3.25, 4e3]]


def points_of(content, columns=None):
    Path("t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return select_points(read_table(Path("t.csv")), columns)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_as_the_clean_file(form):
    points = select_points(read_table(saved(POINTS, form)), None)
    assert (points.columns, points.dropped, points.rows.tolist()) == (["größe", "mass"], 1, [0, 2])
    assert points.values.tolist() == [[1.5, -0.06], [3.25, 4000]]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("header", ["plain,ŒUF", "€uro,y", "°,señor", "£,µm"])
def test_a_short_table_with_symbols_is_not_read_as_another_encoding(header, encoding):
    for end in ("", "\n"):
        assert points_of(f"{header}\n1,2.5\n3,4{end}".encode(encoding)).columns == header.split(",")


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
        ("x,y\n1,2\n3\n5,6\n", "line 3 has 1 cell, but the table's first row, line 1, has 2"),
        ("x,y\n1,2,3\n4,5,6\n7,8,9\n", "line 2 has 3 cells"),
        ("x\n1,5\n2,5\n3,5\n", "the first line of t.csv holds numbers"),
        ("x,,z\n1,2,3\n", "line 1 is empty in column 2"),
        ("x,y\nmm,g\n1,2\n3,4\n", "line 2, column 'x': 'mm' is not a number"),
        ("x;y\n1,5;1.234\n2,5;2.345\n", "line 2, column 'y': '1.234' is not a number"),
        ("x,y\n1_0,2\n3,4\n", "'1_0' is not a number"),
        ('x,y,note\n1,2,"oops\n3,4,fine\n', "line 2 opens a quote that is never closed"),
        ('note,x\n"two\nlines",1\nb,2\nc,oops\n', "line 5, column 'x'"),
        ("id,x\na,1\nb,2\nTotal,3\n", "line 4 holds the totals"),
        ("1.5,2\n3,4\n", "the first line of t.csv holds numbers"),
        ("x,x\n1,2\n", "more than one column named 'x'"),
        ("x,y\na,b\n", "no numeric column"),
        ("x,y\n1,\n,2\n", "no row with a value in each of x, y"),
        (b"PK\x03\x04\x00\x00", "not a text table"),
    ],
)
def test_what_cannot_be_read_is_named(content, message):
    with pytest.raises(InputError, match=message):
        refuse_doubts(points_of(content).doubts)


def test_written_labels_stay_text_and_numbers_keep_every_digit():
    frame = pd.DataFrame({"=1+1": [0.1 + 0.2, -1 / 3], "note": ["@cell", "plain"], "as text": ["-2.5", "+1"]})
    write_csv(frame, Path("out.csv"))
    assert Path("out.csv").read_text().splitlines()[:2] == ["'=1+1,note,as text", "0.30000000000000004,'@cell,-2.5"]
    assert select_points(read_table(Path("out.csv")), ["=1+1"]).values[:, 0].tolist() == [0.1 + 0.2, -1 / 3]


def test_random_numbers_survive_writing_and_reading():
    values = np.random.default_rng(0).lognormal(sigma=10, size=(2_000, 2))
    write_csv(pd.DataFrame(values), Path("out.csv"))
    assert np.array_equal(select_points(read_table(Path("out.csv")), None).values, values)


def test_a_column_may_be_named_with_a_hash_or_two_words():
    assert points_of("# of legs,x\n4,1\n2,3\n", ["# of legs"]).values.tolist() == [[4], [2]]
    assert points_of("body mass\n4\n2\n").columns == ["body mass"]


def test_a_long_table_keeps_the_decimal_mark_and_the_encoding_of_its_ends():
    points = points_of(("x;y;kind\n0,5;NA;7\n" + "0;1;7\n" * 200_000 + "2;3,25;é\n").encode("cp1252"), ["x", "y"])
    assert (len(points.values), points.values[[0, -1]].tolist(), points.dropped) == (200_001, [[0, 1], [2, 3.25]], 1)


def test_one_of_several_sheets_must_be_named():
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame({"Notes": ["by hand"]}).to_excel(book, sheet_name="about", index=False)
        for name, value in (("first", 1), ("second", 2)):
            pd.DataFrame({"x": [value], "y": [0]}).to_excel(book, sheet_name=name, index=False)
    assert read_table(Path("t.xlsx:second")).frame["x"].tolist() == [2]
    for name, message in (("t.xlsx", "tables on the sheets 'first', 'second'"), ("t.xlsx:third", "no sheet 'third'")):
        with pytest.raises(InputError, match=message):
            read_table(Path(name))


@pytest.mark.parametrize("name", ["t.xlsx", "t.npy"])
def test_a_damaged_file_is_named(name):
    Path(name).write_text("x,y\n1,2\n")
    with pytest.raises(InputError, match=name):
        read_table(Path(name))


def test_a_huge_file_is_refused_unread():
    with Path("t.csv").open("wb") as file:
        file.truncate(MOST_BYTES + 10**8)
    with pytest.raises(InputError, match=r"t\.csv holds 2\.1 GB, and the limit for a table is 2 GB"):
        read_table(Path("t.csv"))


@pytest.mark.parametrize("form", ["clean", "xlsx", "npy"])
def test_too_many_cells_are_refused(form):
    np.save("t.npy", np.ones((3, 3)))
    with pytest.raises(InputError, match="the limit is 8"):
        read_table(Path("t.npy") if form == "npy" else saved(POINTS, form), most_cells=8)
