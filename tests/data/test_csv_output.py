"""A CSV file that ebmlab writes keeps numbers as they are, and runs no formula."""

import csv
import io

import pytest

from ebmlab.files.csv_output import csv_text


def written(cell):
    return next(csv.reader(io.StringIO(csv_text([[cell, 1]]))))[0]


@pytest.mark.parametrize(
    "cell", ["-122.4", "+1", "-1e-3", "-1,5", "-1,234.50", "-12%", "-$5.00", "-5,00 €", " -3", "-", "a-b"]
)
def test_numbers_are_written_as_they_are(cell):
    assert written(cell) == cell


@pytest.mark.parametrize(
    "cell",
    ["=1", "=A1", "@SUM(A1)", "-1+2", "+1-555-0100", "-A1", "-$A$1", "-E1", "\t=1", "-1\n=2", "--1", "=$"],
)
def test_a_formula_is_written_as_text(cell):
    assert written(cell) == f"'{cell}"
