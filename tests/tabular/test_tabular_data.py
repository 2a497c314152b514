"""A table's rows are read whole, and known outliers and test rows stay out of training and tuning."""

from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

from ebmlab.data import BreastCancer, OutlierTable, TabularFile
from ebmlab.errors import InputError, MissingDataError
from ebmlab.files.tables.plain_csv import read_plain_csv

ROWS = [f"{i / 4},{('red', 'blue', 'green')[i % 3]}" for i in range(60)]


def written(*lines, name="table.csv"):
    Path(name).write_text("\n".join(lines), "utf-8")
    return name


@pytest.mark.parametrize(
    ("lines", "names", "rows"),
    [
        (["size,colour", *ROWS], ["size", "colour"], 60),
        (ROWS, ["column 1", "column 2"], 60),
        (["red,1", "red,2", "blue,3"], ["column 1", "column 2"], 3),
        (["town,2020", "Ayr,2", "Ayr,3"], ["town", "2020"], 2),
        (["age,smoker", "30,smoker", "40,never"], ["age", "smoker"], 2),
        (["home town", "St Ives", "St Ives", "Ely"], ["home town"], 3),
        (["1.5", "2", "3"], ["column 1"], 3),
    ],
)
def test_the_header_is_told_from_a_row(lines, names, rows, workspace):
    table = read_plain_csv(Path(written(*lines)), None, (), ())
    assert (table.names, len(table.values)) == (names, rows)


def test_csv_arff_and_npz_give_the_same_rows(workspace):
    x = np.random.default_rng(0).integers(0, 999, (60, 2))
    y = np.arange(60) < 9
    rows = [f"{a},{b},{label:d}" for (a, b), label in zip(x, y.tolist(), strict=True)]
    attributes = ["@attribute a real", "@attribute b real", "@attribute y {0,1}"]
    np.savez("table.npz", X=x, y=y)
    paths = [written("a,b,y", *rows), written("@relation r", *attributes, "@data", *rows, name="t.arff")]
    assert len({TabularFile(path, label="y").load(".").digest for path in [*paths, "table.npz"]}) == 1


@pytest.mark.parametrize("source", ["bundled", "file"])
def test_no_row_serves_twice_and_no_outlier_trains(source, workspace):
    lines = [f"{row},{'yes' if i >= 48 else 'no'}" for i, row in enumerate(ROWS)]
    reader = TabularFile(written("size,colour,odd", *lines), label="odd")
    data = (BreastCancer() if source == "bundled" else reader).load(".")
    tuning = data.for_tuning()
    parts = [
        data.row_hashes["test"],
        *(tuning.row_hashes[split] for split in ("train", "validation", "test")),
    ]
    assert not any(set(first) & set(second) for first, second in combinations(parts, 2))
    rows, outliers = (569, 212) if source == "bundled" else (60, 12)
    assert sum(map(len, parts)) == rows
    assert data.y_test.sum() + tuning.y_test.sum() == outliers
    assert 0 < data.y_test.mean() < 1
    assert 0 < tuning.y_test.mean() < 1


@pytest.mark.parametrize("colours", [["red"], ["red", "blue"], ["red", "blue", "green"]])
def test_a_test_file_may_bring_new_categories(colours, workspace):
    train = written("size,colour", *(f"{i},{colours[i % len(colours)]}" for i in range(30)))
    data = TabularFile(train, test_path=written("size,colour", "1,red", "2,pink", "3,", name="b.csv")).load(
        "."
    )
    red = data.preprocessing["categories"]["colour"].index("red")
    np.testing.assert_array_equal(data.x_test[:, 1], [red, 0, np.nan])
    assert data.x_train[:, 1].min() == 1


@pytest.mark.parametrize(
    ("lines", "settings", "message"),
    [
        (["a,y", "1,1", "2,-1", "3,1"], {"label": "y"}, "has -1"),
        (["a,y", "1,1", "2,1"], {"label": "y"}, "every row"),
        (["a,y", "1,0", "2,7"], {"label": "y"}, "line 3"),
        (["a,y", "1,0", "2,1"], {"label": "z"}, "no column 'z', which label names"),
        (["a,b", "1,2"], {}, "too few"),
        (["a,a", *ROWS], {}, "several columns called 'a'"),
    ],
)
def test_a_bad_file_is_refused(lines, settings, message, workspace):
    with pytest.raises(InputError, match=message):
        TabularFile(written(*lines), **settings).load(".")


def test_other_data_never_passes_for_a_benchmark(tmp_path):
    with pytest.raises(MissingDataError, match="ADBench"):
        OutlierTable("wilt").load(tmp_path)
    (tmp_path / "outliers").mkdir()
    np.savez(tmp_path / "outliers/wilt.npz", X=np.zeros((50, 5)), y=np.zeros(50))
    with pytest.raises(InputError, match="is not the wilt table"):
        OutlierTable("wilt").load(tmp_path)
