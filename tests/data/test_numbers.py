"""Training, `predict` and `verdict` read numbers by the same rules, and the fast paths change no value."""

import csv
import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ebmlab.data.points_file import read_points
from ebmlab.errors import InputError
from ebmlab.files.tables import numbers, sheet
from ebmlab.files.tables.formats import read_multilabel
from ebmlab.files.tables.unlabelled import read_rows
from ebmlab.reports.scores import ScoreColumns, _read_scores

NAN = math.nan


def write(path, rows, delimiter):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    return path


def train(path, decimal):
    return read_multilabel(path, 1, ignore=["method", "seed"], decimal=decimal)[0][:, 0]


def predict(path, decimal):
    percentages = ["score"] if "%" in path.read_text("utf-8") else []
    model = {"features": ["score"], "shift": [0], "percentages": percentages}
    return read_rows(path, model, decimal).x[:, 0]


def verdict(path, decimal):
    scores = _read_scores(path, ScoreColumns("method", "seed", "score"), "A", "B", decimal)
    return np.array([*scores["A"].values(), *scores["B"].values()], float)


@pytest.fixture(params=[train, predict, verdict])
def read(request, tmp_path):
    def read_column(cells, delimiter, decimal=None):
        rows = [(method, seed, cell, 1) for method in "AB" for seed, cell in enumerate(cells)]
        path = write(tmp_path / "a.csv", [("method", "seed", "score", "y"), *rows], delimiter)
        return request.param(path, decimal)[: len(cells)]

    return read_column


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["-1.5", "+2", ".5", "3.", "1E-3", "−4"], [-1.5, 2, 0.5, 3, 0.001, -4]),
        (["-1,5", "1.200", "2,5e2"], [-1.5, 1200, 250]),
        (["1,200", "1 200", "1\u202f200", "1'200.5"], [1200, 1200, 1200, 1200.5]),
        (["88%", "7,5 %", "", "-3%"], [88, 7.5, NAN, -3]),
        (["0.5", "", "?", "NA", "n/a", "#N/A", "Null", "NaN", "-nan", "-", "None"], [0.5, *[NAN] * 10]),
    ],
)
def test_every_command_reads_the_same_values(read, cells, values, delimiter):
    assert_array_equal(read(cells, delimiter), values)


@pytest.mark.parametrize(
    "cells", [["1", "1,200"], ["1", "1.200"], ["0.5", "0,5"], ["0.5", "50%"], ["1", "1_0"], ["1", "$5"]]
)
def test_every_command_refuses_the_same_cells(read, cells):
    with pytest.raises(InputError, match="line 3"):
        read(cells, ";")


def test_every_command_takes_a_decimal_mark(read):
    assert_array_equal(read(["1,200"], ";", "."), [1200])
    assert_array_equal(read(["1,200"], ";", ","), [1.2])


def test_none_and_a_dash_stay_categories_among_words(tmp_path):
    path = write(tmp_path / "a.csv", [("pool", "y"), ("None", 1), ("small", 0), ("-", 1)], ",")
    assert read_multilabel(path, 1)[0].tolist() == [[0, 1, 0], [0, 0, 1], [1, 0, 0]]


def test_percentages_are_a_header_only_above_plain_numbers(tmp_path):
    rows = [("5%", "95%"), (1, 2), (3, 4)]
    assert read_points(write(tmp_path / "a.csv", rows, ",")).names == ["5%", "95%"]
    rows = [("5%", "95%"), ("1%", "2%")]
    assert read_points(write(tmp_path / "a.csv", rows, ",")).values.tolist() == [[5, 95], [1, 2]]


@pytest.mark.parametrize(("delimiter", "decimal"), [(",", "."), ("\t", "."), (";", ",")])
@pytest.mark.parametrize("untidy", [False, True])
def test_the_fast_paths_give_the_values_of_the_plain_one(tmp_path, monkeypatch, delimiter, decimal, untidy):
    random = np.random.default_rng(0)
    x = random.normal(size=(200, 4)) * 10.0 ** random.integers(-30, 30, (200, 4))
    rows = [
        [f"row {i}", *(repr(value).replace(".", decimal) for value in row), i % 2]
        for i, row in enumerate(x.tolist())
    ]
    if untidy:
        # Each of these lies in another block of rows.
        for row, cell, value in [(3, "", NAN), (70, "NA", NAN), (110, "-", NAN), (199, "1 200", 1200)]:
            rows[row][2] = cell
            x[row, 1] = value
    path = write(tmp_path / "a.csv", [["id", *"abcdy"], *rows], delimiter)
    monkeypatch.setattr(sheet, "BLOCK_CELLS", 1)
    parsed = []
    parse_number = numbers.parse_number
    monkeypatch.setattr(numbers, "parse_number", lambda *given: parsed.append(given) or parse_number(*given))

    fast = read_multilabel(path, 1, ignore=["id"])[0]
    assert len(parsed) == (sheet.MIN_BLOCK_ROWS + 200 % sheet.MIN_BLOCK_ROWS if untidy else 0)
    monkeypatch.setattr(sheet.Sheet, "_read_plain_numbers", lambda *_: None)
    by_column = read_multilabel(path, 1, ignore=["id"])[0]
    monkeypatch.setattr(numbers, "_plain_numbers", lambda *_: None)
    by_cell = read_multilabel(path, 1, ignore=["id"])[0]
    for found in (fast, by_column, by_cell):
        assert_array_equal(found, x)


def test_categories_do_not_depend_on_the_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(sheet, "BLOCK_CELLS", 1)
    colours = ["red"] * 40 + [""] * 70 + ["blue", "green"]
    path = write(tmp_path / "a.csv", [("colour", "y"), *((colour, 1) for colour in colours)], ",")
    expected = [[0, 0, 1]] * 40 + [[NAN] * 3] * 70 + [[1, 0, 0], [0, 1, 0]]
    assert_array_equal(read_multilabel(path, 1)[0], expected)
