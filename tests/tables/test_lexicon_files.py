from pathlib import Path

import numpy as np
import pytest
from forms import FORMS, saved

from vcc_lightning.errors import InputError
from vcc_lightning.tables.lexicon import read_lexicon, read_weights

DATA, HYPOTHESES = ["NA", "007", "red cap", "none"], ["null", "größe", "$x_1"]
WEIGHTS = [[1, 0.06, 0], [0, True, 1250.5], [False, 0, 2], [0.125, 1, 0]]
WIDE = [["term", *HYPOTHESES], *([datum, *row] for datum, row in zip(DATA, WEIGHTS, strict=True))]
PAIRS = [[datum, *pair] for datum, *row in WIDE[1:] for pair in zip(HYPOTHESES, row, strict=True) if pair[1]]
LONG = [["pair", "term", "meaning", "count"], *([f"p{number}", *pair] for number, pair in enumerate(PAIRS))]


def parts(lexicon):
    return list(lexicon.index), list(lexicon.columns), lexicon.to_numpy().tolist()


def written(content):
    Path("t.csv").write_text(content, encoding="utf-8")
    return Path("t.csv")


@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_as_the_clean_file(form):
    assert parts(read_lexicon(saved(WIDE, form))) == (DATA, HYPOTHESES, WEIGHTS)
    assert parts(read_lexicon(saved(LONG, form), long=["term", "meaning", "count"])) == (DATA, HYPOTHESES, WEIGHTS)


@pytest.mark.parametrize(
    ("content", "settings", "data", "hypotheses"),
    [
        ("1,2\n3,0\n", {}, "01", "01"),
        ("Weights\n1,2\n3,0\n", {}, "01", "01"),
        ("# written by a script\n1.0e+00 2.0e+00\n3.0e+00 0.0e+00\n", {}, "01", "01"),
        ("x,y\n1,2\n3,0\n", {}, "01", "xy"),
        ("a,1,2\nb,3,0\n", {}, "ab", "01"),
        (",5,6\n7,1,2\n8,3,0\n", {}, "78", "56"),
        ("word,5,6\n7,1,2\n8,3,0\n", {}, "78", "56"),
        ('"5" "6"\n"7" 1 2\n"8" 3 0\n', {}, "78", "56"),
        ("code,x,y\n007,1,2\n008,3,0\n", {}, ["007", "008"], "xy"),
        ("code,5,6\n7,1,2\n8,3,0\n", {"labels": "both"}, "78", "56"),
        ("7,1,2\n8,3,0\n", {"labels": "rows"}, "78", "01"),
        ("w,x,y\n#a,1,2\n# of b,3,0\n", {}, ["#a", "# of b"], "xy"),
        ("Weight,Datum,Hypothesis\n1,1,01\n2,1,1\n3,2,01\n", {}, "12", ["01", "1"]),
    ],
)
def test_labels_are_optional_and_may_be_numbers(content, settings, data, hypotheses):
    expected = (list(data), list(hypotheses), [[1, 2], [3, 0]])
    assert parts(read_lexicon(written(content), **settings)) == expected


def test_unusual_shapes_are_read():
    np.save("t.npy", np.array([[True, False]]))
    assert parts(read_lexicon(Path("t.npy"))) == parts(read_lexicon(written("1,0\n"))) == (["0"], ["0", "1"], [[1, 0]])
    assert parts(read_lexicon(written(",x\na,1\nb,2\n"))) == (["a", "b"], ["x"], [[1], [2]])
    assert parts(read_lexicon(written("1,2,3\n4,5,6\n7,8,9\n")))[2] == [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
    pairs = read_lexicon(written("Pairs\nw,m\na,x\nb,y\na,y\n"), long=["w", "m"])
    assert parts(pairs) == (["a", "b"], ["x", "y"], [[1, 1], [0, 1]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "t.csv has no rows"),
        ("\n ,\n", "t.csv has no rows"),
        ("w,x,y\n", "has labels but no weights"),
        ("w,x,y\na,0,0\n", "t.csv is all zeros"),
        ("Title\n\nw,x,y\na,1,1\nb,1,-.06\n", "t.csv, line 5, column 'y': the weight -0.06 is negative"),
        ("1,1\n1,inf\n", "line 2, column 2: the weight inf is infinite"),
        ("1,1\nnan,1\n", "line 2, column 1: the weight is missing or NaN"),
        ("w,x,y\na,,1\n", "line 2, column 'x': the weight is missing"),
        ("x,y\n1,1\noops,1\n", "line 3, column 'x': 'oops' is not a number"),
        ("1,oops,1\n1,1,1\n", "line 1, column 2: 'oops' is not a number"),
        ("w;x;y\na;1,234;1\n", "'1,234' is not a number"),
        ("w,x,y\na,1\nb,1,1\n", "line 2 has 2 cells, but the table's first row, line 1, has 3"),
        ("w,x,y\na,1,1\nb,1,1,1\n", "line 3 has 4 cells"),
        ("1,2\n3,4,5\n6,7,8\n", "line 2 has 3 cells"),
        ("a,1\nb,4,5\nc,7,8\n", "line 2 has 3 cells"),
        ("1,2\n,4,5\n6,7,8\n", "line 2 has 3 cells"),
        ("5\n3,4,5\n6,7,8\n", "line 2 has 3 cells"),
        ("My title\n1 0 1\n0 1 1\n", "line 2 has 3 cells"),
        ("w,x,y\na,1,1\na,1,0\n", "line 3, column 1: the label 'a' is a duplicate of that in line 2"),
        ("w,x,x\na,1,1\n", "line 1, column 3: the label 'x' is a duplicate of that in line 1, column 2"),
        ("w,x,y\na,1,1\nb,1,1\n,1,1\n", "line 4, column 1: the label is empty"),
        ("code,x,y\n1,1,0\n2,0,1\n3,1,1\n", r"the first column of t.csv \(1, 2, 3, …\) may be labels or weights"),
        ("0,1,2\n0.5,0.2,0.1\n", "the first row of t.csv"),
        ("thing,2019,2020,2021\na,1,0,1\nb,0,1,1\n", "the first row of t.csv"),
        ("w,x,y\na,1,0\nb,1,1\nTotal,2,1\n", "the row 'Total' holds the totals"),
        ("w,x,y,Sum\na,1,0,1\nb,1,1,2\n", "column 'Sum' holds the totals"),
        ("w,m,n\na,x,1\n", "'x' is not a number. If it is a label, see --labels for a wide table and --long"),
        ("datum,hypothesis,count\na,x,1\n", "has no column 'weight'"),
        ("datum,hypothesis\na,x\nb,x\na,x\n", "line 4, column 'datum': the pair 'a', 'x' is already in line 2"),
        ("datum,hypothesis\ncaf\u00e9,x\ncafe\u0301,y\n", "line 3, column 'datum': the label .* is a duplicate"),
        ("datum,hypothesis,weight\na,x,-1\n", "line 2, column 'weight': the weight -1 is negative"),
    ],
)
def test_what_cannot_be_read_is_named(content, message):
    with pytest.raises(InputError, match=message):
        read_lexicon(written(content))


def test_a_long_table_that_would_not_fit_is_refused_before_it_is_built():
    content = "datum,hypothesis\n" + "".join(f"d{row},h{row}\n" for row in range(100_000))
    with pytest.raises(InputError, match=r"100,000 data and 100,000 hypotheses.*limit for a lexicon is 50,000,000"):
        read_lexicon(written(content))


@pytest.mark.parametrize("content", ["a,3\nb,1\n", "term,prior\na,3\nb,1\n", "a,b\n3,1\n", '"x"\n"a" 3\n"b" 1\n'])
def test_labelled_weights_keep_their_labels(content):
    assert read_weights(written(content)).to_dict() == {"a": 3, "b": 1}


@pytest.mark.parametrize("content", ["3\n1\n", "3,1\n", "prior\n3\n1\n"])
def test_unlabelled_weights_keep_their_order(content):
    assert read_weights(written(content)).tolist() == [3, 1]
