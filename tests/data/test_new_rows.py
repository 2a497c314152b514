"""`predict` reads one row for each row of its input, and copies the other columns as they are."""

import csv

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from ebmlab.data import MultilabelFile
from ebmlab.errors import InputError
from ebmlab.files.tables.numbers import NumberColumn
from ebmlab.files.tables.unlabelled import read_rows

NAN = np.nan
MODEL = {"features": ["a", "b"], "shift": [0, 0], "fill": [0, 0], "labels": ["y"]}
ONE_FEATURE = {"features": ["wing size"], "shift": [0], "fill": [0]}
ROWS = [[NAN, NAN], [1.5, 2], [1.5, 2], [NAN, NAN], [NAN, 3], [NAN, NAN]]


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, model=MODEL, name="new.csv"):
        (tmp_path / name).write_text(text, encoding="utf-8", newline="")
        return read_rows(tmp_path / name, model)

    return write_and_read


@pytest.mark.parametrize(
    "options",
    [
        {"index": False},
        {"index": True},
        {"index": False, "header": False},
        {"index": False, "sep": ";", "decimal": ",", "lineterminator": "\r\n"},
        {"index": False, "sep": "\t"},
        {"index": False, "quoting": csv.QUOTE_ALL},
        {"index": False, "na_rep": "NA"},
        {"index": False, "lineterminator": "\r\r\n"},  # Python's csv module writes this on Windows
    ],
)
def test_empty_and_repeated_rows_keep_their_places(read, options):
    frame = pd.DataFrame(ROWS, columns=["a", "b"], index=[0, 1, 1, 2, 0, 3])
    assert_array_equal(read(frame.to_csv(**options)).x, ROWS)
    assert_array_equal(read_rows(frame, MODEL).x, ROWS)


def test_an_arff_file_keeps_its_empty_rows(read):
    text = "@relation r\n@attribute a real\n@attribute b real\n@data\n?,?\n1.5,2\n1.5,2\n,\n% note\n,3\n,\n"
    assert_array_equal(read(text, name="new.arff").x, ROWS)


@pytest.mark.parametrize(
    "text", ["wing size\n1.5\n\n2\n\n", 'wing size\n1.5\n""\n2\n', "Wing Size\n1,5\n\n2", "1.5\n\n2\n"]
)
def test_a_blank_line_is_a_row_in_a_table_of_one_column(read, text):
    assert_array_equal(read(text, ONE_FEATURE).x, [[1.5], [NAN], [2]])


def test_a_model_that_fills_in_nothing_ignores_only_the_empty_rows_below_the_table(read):
    model = {"features": ["a", "b"], "shift": [0, 0]}
    assert_array_equal(read("a,b\n1,2\n,\n3,4\n,\n,\n", model).x, [[1, 2], [NAN, NAN], [3, 4]])


def test_other_columns_are_copied_whole(read):
    rows = read('Title\n\nnote,a,note,y,b\n007,1," two\nlines ",1,2\n,,,,\n\nNA,3,-1.50,0,4\n')
    assert_array_equal(rows.x, [[1, 2], [NAN, NAN], [3, 4]])
    assert rows.others == {"note": ["007", "", "NA"], "note.1": [" two\nlines ", "", "-1.50"]}


def test_a_numeric_data_frame_is_read_like_its_array_and_never_as_text(monkeypatch):
    monkeypatch.delattr(NumberColumn, "read")
    x = np.random.default_rng(0).normal(size=(20, 2)).astype(np.float32)
    frame = pd.DataFrame({"id": "row", "B": x[:, 1], "a": x[:, 0]})
    assert_array_equal(read_rows(frame, MODEL).x, read_rows(x, MODEL).x)
    assert_array_equal(read_rows(pd.DataFrame({"a": [1], "b": [2]}), MODEL).x, [[1, 2]])
    nullable = pd.DataFrame({"a": pd.array([1, None], "Int64"), "b": [0.5, 2]})
    assert_array_equal(read_rows(nullable, MODEL).x, [[1, 0.5], [NAN, 2]])


def test_the_rows_of_a_data_frame_are_a_copy():
    frame = pd.DataFrame(np.ones((3, 2)), columns=["a", "b"])
    read_rows(frame, MODEL).x[:] = 0
    assert (frame == 1).all(axis=None)


def test_a_mixed_data_frame_is_read_like_its_csv_file(read):
    categories = {"colour": ["blue", "green", "red"], "sale": ["false", "true"], "site": ["7", "9"]}
    model = {"features": ["a", "b", *categories], "categories": categories, "shift": [0] * 7, "fill": [0] * 7}
    frame = pd.DataFrame({"a": [0.1, NAN], "b": ["1,200.5", None], "colour": pd.Categorical(["red", None])})
    frame = frame.assign(sale=[True, False], site=[9, 7])
    expected = [[0.1, 1200.5, 0, 0, 1, 1, 1], [NAN, NAN, NAN, NAN, NAN, 0, 0]]
    assert_array_equal(read_rows(frame, model).x, expected)
    assert_array_equal(read(frame.to_csv(), model).x, expected)
    with pytest.raises(InputError, match="row 2: 'b' is 'high'"):
        read_rows(frame.assign(b=["1", "high"]), model)


def test_a_feature_has_percent_signs_everywhere_or_nowhere(read, tmp_path):
    (tmp_path / "train.csv").write_text("a,b,y\n" + "".join(f"{i}%,{i},1\n" for i in range(20)))
    model = MultilabelFile(str(tmp_path / "train.csv"), 1).load(tmp_path).preprocessing
    assert read("a,b\n12%,3\n", model).x.tolist() == [[12, 3]]
    with pytest.raises(InputError, match="'a' as percentages"):
        read("a,b,y\n0.12,3,1\n", model)
    with pytest.raises(InputError, match="percent signs in only one"):
        MultilabelFile(str(tmp_path / "train.csv"), 1, str(tmp_path / "new.csv")).load(tmp_path)
    with pytest.raises(InputError, match="'b' as plain numbers"):
        read("a,b\n12%,3%\n", model)
