import functools
import hashlib
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ebmlab.data import mulan
from ebmlab.data.mulan import Mulan
from ebmlab.data.multilabel_file import MultilabelFile
from ebmlab.errors import InputError, MissingDataError


@pytest.fixture
def load(tmp_path):
    def write_and_load(train, test=None, suffix="csv", labels=1, **options):
        (path := tmp_path / f"train.{suffix}").write_text(train)
        if test is not None:
            (tmp_path / f"test.{suffix}").write_text(test)
            options["test_path"] = str(tmp_path / f"test.{suffix}")
        return MultilabelFile(str(path), labels, **options).load(tmp_path)

    return write_and_load


def nominal_arff(colours, rows):
    return f"@relation r\n@attribute c {{{colours}}}\n@attribute y {{0,1}}\n@data\n{rows}"


def test_statistics_come_from_the_kept_training_rows(load):
    train, test = "a,b,c,y\n1,5,,1\n3,5,,1\n,5,,1\n900,9,,0", "a,b,c,y\n,6,7,1\n12,5,,1\n0,0,0,0\n0,0,0,0"
    data = load(train, test, drop_unlabelled=True)
    assert (data.dropped_train, data.dropped_test, data.label_names) == (1, 2, ("y",))
    assert_allclose(data.x_train, [[-1, 0, 0], [1, 0, 0], [0, 0, 0]])
    assert_allclose(data.x_test, [[0, 1, 0], [10, 0, 0]])
    assert_allclose(load(train, test, drop_unlabelled=True, standardise=False).x_test[0], [2, 6, 0])
    assert load(train, test).y_test.tolist() == [[1], [1], [0], [0]]


def test_held_out_rows_are_fixed_and_the_digest_follows_the_values(load):
    text = "x,y\n" + "".join(f"{row},{row % 2}\n" for row in range(10))
    options = {"test_share": 0.3, "standardise": False, "split_by": "position"}
    data = load(text, **options)
    assert data.x_test.ravel().tolist() == [4, 8, 9]
    assert sorted([*data.x_train.ravel(), *data.x_test.ravel()]) == list(range(10))
    assert_array_equal(data.x_train % 2, data.y_train)
    assert load(text.replace(",", ";"), **options).digest == data.digest
    assert load(text.replace("9,1", "9,0"), **options).digest != data.digest


def test_the_test_file_takes_the_training_files_coding(load):
    data = load(nominal_arff("r,g,b", "r,1"), nominal_arff("b,r", "r,1\nb,0"), "arff", standardise=False)
    assert data.x_test.tolist() == [[1, 0, 0], [0, 0, 1]]
    data = load("c,y\nr,1\ng,0\nb,0", "c,y\nr,1", standardise=False)
    assert data.x_test.tolist() == data.x_train[:1].tolist() == [[0, 0, 1]]
    data = load("0 0:1\n1 1:2", "2 2:3", "svm", None, standardise=False)
    assert (data.x_test.tolist(), data.y_test.tolist()) == ([[0, 0, 3]], [[0, 0, 1]])
    assert data.x_train.tolist() == [[1, 0, 0], [0, 2, 0]]


@pytest.mark.parametrize(
    ("train", "test", "options", "cause"),
    [
        ("a,b,y\n1,2,1", "b,a,y\n1,2,1", {}, "feature 'a' is 'b' in the second"),
        ("a,y\n1,1", "a,z\n1,1", {}, "label 'y' is 'z' in the second"),
        ("a,b,y\n1,2,1", "a,y\n1,1", {}, "2 and 1 features"),
        ("a,y\n1,1", "a,y\nred,1", {}, "nominal in one"),
        ("a,y\nred,1", "a,y\nblue,1", {}, "line 2: 'a' is 'blue', a category that"),
        ("a,y\n1,1", "a,y\n1,0", {"drop_unlabelled": True}, "no test rows: none of them has a label"),
        ("a,y\n1,1", None, {"split_by": "position"}, "no test rows: test_share"),
        ("a,y\n1,1\n1,0", None, {}, "needs 2 different ones, but has 1"),
        ("a,y\n1,1", None, {"split_by": "name"}, "content or position"),
        ("a,y\n1,1", None, {"test_share": 1.0}, "between 0 and 1"),
        ("a,y\n1,1", "a,y\n1,1", {"test_share": 0.2}, "not both"),
        ("a,y\n1e300,1", "a,y\n1,1", {"standardise": False}, "too large for float32"),
    ],
)
def test_refusals(load, train, test, options, cause):
    with pytest.raises(InputError, match=cause):
        load(train, test, **options)


@pytest.mark.parametrize(
    ("name", "shape", "test_rows", "dropped", "constant_accuracy"),
    [
        ("yeast", (1500, 103), 917, (0, 0), 76.70),
        ("scene", (1211, 294), 1196, (0, 0), 81.90),
        ("emotions", (391, 72), 202, (0, 0), 67.08),
        ("birds", (179, 271), 172, (143, 151), 90.42),
        ("cal500", (402, 68), 100, (0, 0), 85.76),
        ("mediamill_subset", (1447, 120), 478, (53, 22), 96.52),
    ],
)
def test_real_sets(real_data, name, shape, test_rows, dropped, constant_accuracy):
    folder = real_data(f"multilabel/{name}")
    data = Mulan(name).load(folder)
    assert (data.name, data.x_train.shape, len(data.x_test)) == (name, shape, test_rows)
    assert (data.dropped_train, data.dropped_test) == dropped
    majority = data.y_train.mean(axis=0) > 0.5
    assert 100 * (majority == data.y_test).mean() == pytest.approx(constant_accuracy, abs=0.005)
    for file in (folder / "multilabel" / name).glob(f"{name}*"):
        assert hashlib.sha256(file.read_bytes()).hexdigest()[:32] == mulan.SHA256_PREFIXES[file.name]


@pytest.mark.parametrize("name", ["yeast", "mediamill"])
def test_missing_sets_say_which_files_go_where(tmp_path, name):
    with pytest.raises(MissingDataError) as error:
        Mulan(name).load(tmp_path)
    assert f"{name}-train.arff, {name}-test.arff, {name}.xml in {tmp_path / 'multilabel' / name}" in str(
        error.value
    )


def write_set(folder, name):
    folder.mkdir(parents=True)
    for part in ("train", "test"):
        (folder / f"{name}-{part}.arff").write_text(nominal_arff("r,g", "r,1\ng,1"))
    (folder / f"{name}.xml").write_text('<labels><label name="y"/></labels>')


def test_mediamill_is_read_only_at_its_full_size(tmp_path, monkeypatch):
    write_set(tmp_path / "multilabel/mediamill", "mediamill")
    with pytest.raises(InputError, match="not Mulan's file"):
        Mulan("mediamill").load(tmp_path)
    monkeypatch.setitem(mulan.SHAPES, "mediamill", ((2, 2), 1, 1))
    assert Mulan("mediamill").load(tmp_path).x_train.tolist() == [[-1], [1]]


def test_download_is_checked(tmp_path, monkeypatch):
    write_set(served := tmp_path / "mirror/yeast", "yeast")
    monkeypatch.setenv("EBMLAB_OFFLINE", "0")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setitem(mulan.SHAPES, "yeast", ((2, 2), 1, 1))
    with HTTPServer(
        ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=served.parent)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        option = Mulan("yeast", urls=[f"http://127.0.0.1:{server.server_port}/"])
        try:
            with pytest.raises(MissingDataError, match="wrong checksum"):
                option.load(tmp_path)
            assert not list((tmp_path / "multilabel/yeast").iterdir())
            for file in served.iterdir():
                checksum = hashlib.sha256(file.read_bytes()).hexdigest()
                monkeypatch.setitem(mulan.SHA256_PREFIXES, file.name, checksum)
            assert_array_equal(option.load(tmp_path).y_test, np.ones((2, 1)))
        finally:
            server.shutdown()
