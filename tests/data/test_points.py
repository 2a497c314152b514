import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from ebmlab.data import PointsFile, SyntheticPoints, points_file
from ebmlab.data.points import BOX
from ebmlab.data.synthetic_points import SHAPES
from ebmlab.errors import InputError
from ebmlab.metrics.plane import PlaneGrid

POINTS = np.random.default_rng(0).normal([100, -3], [20, 0.5], (30, 2)).round(2)


@pytest.mark.parametrize("name", SHAPES)
def test_the_samples_follow_the_stated_density_and_it_fits_the_box(name):
    data, grid = SyntheticPoints(name, train=20000, held_out=2).load(None), PlaneGrid(BOX, 80)
    mass = np.exp(data.true_log_density(grid.centres.numpy())) * grid.cell_width**2
    assert mass.sum() == pytest.approx(1, abs=1e-4)
    expected = 20000 * mass.reshape(10, 8, 10, 8).sum((1, 3))
    counts = np.histogram2d(*data.train.flip(1).T.numpy(), bins=10, range=[BOX, BOX])[0]
    busy = expected > 20
    assert stats.chi2.sf(((counts - expected) ** 2 / expected)[busy].sum(), busy.sum()) > 1e-3


SAVERS = {
    "plain.csv": lambda path: np.savetxt(path, POINTS, delimiter=","),
    "numpy.csv": lambda path: np.savetxt(path, POINTS, delimiter=",", header="x,y"),
    "spaces.txt": lambda path: np.savetxt(path, POINTS),
    "indexed.csv": lambda path: pd.DataFrame(POINTS, columns=["x", "y"]).to_csv(path),
    "unnamed.csv": lambda path: pd.DataFrame(POINTS).to_csv(path),
    "unnamed_bare.csv": lambda path: pd.DataFrame(POINTS).to_csv(path, index=False),
    "excel.CSV": lambda path: pd.DataFrame(POINTS, columns=["Höhe", "y"]).to_csv(
        path, sep=";", decimal=",", index=False, encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(POINTS).astype(">f8")),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name):
    SAVERS[name](tmp_path / name)
    np.testing.assert_array_equal(points_file.read_points(tmp_path / name)[0], POINTS)


def test_named_columns_are_scaled_into_the_box_and_split_without_loss(tmp_path):
    pd.DataFrame({"id": "a", "up": POINTS[:, 1], "across": POINTS[:, 0]}).to_csv(tmp_path / "a.csv")
    data = PointsFile(
        tmp_path / "a.csv", columns=("across", "up"), box=(0, 200, -6, 2), split_by="position"
    ).load(None)
    assert [len(split) for split in (data.train, data.validation, data.test)] == [18, 6, 6]
    restored = (torch.cat([data.train, data.validation, data.test]).numpy() + 4) * [25, 1] + [0, -6]
    np.testing.assert_allclose(np.sort(restored, 0), np.sort(POINTS, 0), atol=1e-4)
    assert data.log_area_ratio == pytest.approx(np.log(25))


@pytest.mark.parametrize(
    ("content", "settings", "cause"),
    [
        ("x,y,z\n1,2,3\n", {}, "Set columns"),
        ("x,y\n1,2\n3,\n", {}, "line 3: a coordinate is missing"),
        ("x,y\n1,2\n3,high\n", {}, "line 3: 'y' is 'high'"),
        ("x,y\n1,2\n", {"columns": ("x", "z")}, "no column 'z'"),
        ("x,y\n1,2\n", {}, "at least 20"),
        (np.ones((30, 2)), {}, "same for all points"),
        (np.ones((2, 30)), {}, r"shaped \(n, 2\)"),
        (np.full((30, 2), None), {}, "not an npy file of numbers"),
        (np.zeros((41, 2)), {}, "past the limit"),
        (POINTS, {"box": (0, 1, 0, 1)}, "must hold the points"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, monkeypatch, content, settings, cause):
    monkeypatch.setattr(points_file, "MAX_POINTS", 40)
    path = tmp_path / ("a.csv" if isinstance(content, str) else "a.npy")
    path.write_text(content) if isinstance(content, str) else np.save(path, content)
    with pytest.raises(InputError, match=cause):
        PointsFile(path, **settings).load(None)
