"""Regression data: a user's file, the UCI splits, and the 1-D task's exact KL divergence."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from ebmlab.data import BranchingCurve, RegressionFile, UciRegression
from ebmlab.errors import InputError, MissingDataError
from ebmlab.files.preprocessing import rescale

SPLITS = ("train", "validation", "test")


def load(frame, folder, **options):
    frame.to_csv(folder / "table.csv", index=False)
    return RegressionFile(str(folder / "table.csv"), **options).load(folder)


def test_rows_keep_their_side_when_others_are_added_and_copies_stay_together(tmp_path):
    frame = pd.DataFrame({"x": np.arange(300) / 7, "y": np.arange(300)})
    before = load(frame[:200], tmp_path)
    after = load(pd.concat([frame, frame[:50]]).sample(frac=1, random_state=0), tmp_path)
    for split in SPLITS:
        assert {y for y in getattr(after, f"y_{split}") if y < 200} == set(getattr(before, f"y_{split}"))
    tuning = before.for_tuning()
    assert sorted([*tuning.y_train, *tuning.y_test]) == sorted(before.y_train)


def test_a_few_categories_with_repeated_targets_all_reach_every_split(tmp_path):
    data = load(pd.DataFrame({"kind": [*"abc"] * 200, "y": [1, 2, 3] * 200}), tmp_path)
    assert all(set(getattr(data, f"y_{split}")) == {1, 2, 3} for split in SPLITS)


def test_test_rows_do_not_affect_the_scaling(tmp_path):
    frame = pd.DataFrame({"x": np.arange(50), "y": np.arange(50)})
    found = []
    for size in (1, 1000):
        (size * frame).to_csv(tmp_path / "test.csv", index=False)
        found.append(repr(load(frame, tmp_path, test_path=str(tmp_path / "test.csv")).preprocessing))
    assert found[0] == found[1]


def test_npz_and_arff_files_give_the_rows_of_a_csv_file(tmp_path):
    x = np.arange(30.0)
    np.savez(tmp_path / "table.npz", X=x[:, None], y=2 * x)
    rows = "".join(f"{2 * value},{value}\n" for value in x)
    (tmp_path / "table.arff").write_text(f"@relation r\n@attribute y real\n@attribute x real\n@data\n{rows}")
    expected = load(pd.DataFrame({"x": x, "y": 2 * x}), tmp_path).digest
    assert RegressionFile(str(tmp_path / "table.npz")).load(tmp_path).digest == expected
    assert RegressionFile(str(tmp_path / "table.arff"), target="y").load(tmp_path).digest == expected


@pytest.mark.parametrize(
    ("y", "options", "cause"),
    [
        (["low", "high"], {}, "holds categories"),
        ([1, np.inf], {}, "infinite in line 3"),
        ([np.nan, np.nan], {}, "missing in every row"),
        ([1], {}, "too few different rows"),
        ([1, 2], {"target": "price"}, "no column 'price', which target names"),
    ],
)
def test_a_bad_table_is_named(y, options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        load(pd.DataFrame({"x": range(len(y)), "y": y}), tmp_path, **options)


def test_a_missing_or_other_benchmark_file_says_what_to_put_where(tmp_path):
    with pytest.raises(
        MissingDataError, match=r"UCI_Datasets/energy/data.*test_rows.*regression/energy\.npz"
    ):
        UciRegression("energy").load(tmp_path)
    (tmp_path / "regression").mkdir()
    np.savez(tmp_path / "regression/energy.npz", x=np.ones((9, 8)), y=np.ones(9), test_rows=np.ones((20, 1)))
    with pytest.raises(InputError, match="is not the energy table"):
        UciRegression("energy").load(tmp_path)


def test_a_uci_split_tests_on_the_published_rows(real_data):
    folder = real_data("regression/concrete.npz")
    published = np.load(folder / "regression/concrete.npz")
    rows = published["test_rows"][7]
    data = UciRegression("concrete", 7).load(folder)
    assert sorted(data.y_test) == sorted(published["y"][rows])
    assert sorted([*data.y_train, *data.y_validation]) == sorted(np.delete(published["y"], rows))


def true_density(x, y):
    branches = 0.8 * stats.norm.pdf(y, np.sin(x), 0.075) + 0.2 * stats.norm.pdf(y, -np.sin(x), 0.075)
    return np.where(x < 0, branches, stats.lognorm.pdf(y + 1, 0.25))


def test_the_kl_divergence_matches_a_grid_and_the_generated_points():
    def model(x, y):
        return stats.t.logpdf(y, 4, np.sin(x) / 2, 0.4)

    data = BranchingCurve(test_samples=50_000).load(".")
    found = data.kl_divergence(model)
    x = np.linspace(-3, 3, 513)[:-1, None] + 3 / 512
    y, spacing = np.linspace(-3, 3, 1024, retstep=True)
    on_grid = spacing * special.rel_entr(true_density(x, y), np.exp(model(x, y))).sum(1).mean()
    assert found == pytest.approx(on_grid, abs=1e-4)

    x = data.x_test[:, 0] * data.preprocessing["scale"] + data.preprocessing["shift"]
    assert rescale(x[:, None].copy(), data.preprocessing) == pytest.approx(data.x_test)
    sampled = np.log(true_density(x, data.y_test)) - model(x, data.y_test)
    assert found == pytest.approx(sampled.mean(), abs=3 * stats.sem(sampled))
