import numpy as np
import pytest
import torch
from PIL import Image

from ebmlab.data.image_files import LabelledImageFile
from ebmlab.data.mnist import LabelledMnist
from ebmlab.errors import InputError, MissingDataError

X = np.random.default_rng(0).integers(256, size=(30, 32, 32, 3), dtype=np.uint8)
Y = np.arange(30) // 10
CLEAN = {"x_train": X, "y_train": Y, "x_test": X[::5], "y_test": Y[::5]}


def load(path, **settings):
    return LabelledImageFile(str(path), **settings).load(path.parent)


def load_npz(tmp_path, **changes):
    np.savez(
        tmp_path / "mine.npz", **{key: value for key, value in (CLEAN | changes).items() if value is not None}
    )
    return load(tmp_path / "mine.npz")


def save_folders(root, images, labels, names=("2", "9", "10")):
    for row, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / names[label] / f"{row:02}.PNG")


@pytest.mark.parametrize(
    "changes",
    [
        {"y_train": Y[:, None].astype(np.uint8)},
        {"y_train": Y + 1.0, "y_test": Y[::5] + 1},
        {"y_train": np.array(["cat", "dog", "émeu"])[Y], "y_test": np.array(["cat", "dog", "émeu"])[Y[::5]]},
        {"x_train": X / 255, "x_test": X[::5].astype(np.uint16) * 257},
        {"x_train": X.transpose(0, 3, 1, 2), "x_test": np.asfortranarray(X[::5])},
    ],
)
def test_common_ways_to_save_give_the_same_data(tmp_path, changes):
    assert load_npz(tmp_path, **changes).digest == load_npz(tmp_path).digest


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_test": None}, "lacks y_test"),
        ({"x_train": X.reshape(30, -1)}, "has shape"),
        ({"x_test": X[::5, :20]}, "but test images"),
        ({"y_train": np.eye(3)[Y]}, "one label for each"),
        ({"y_train": Y / 2}, "whole numbers"),
        ({"y_train": Y * 0}, "has only 1 class"),
        ({"y_test": Y[::5] + 1}, "lack one: 0, 3"),
        ({"y_train": Y.astype(object)}, "plain arrays"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        load_npz(tmp_path, **changes)


def test_folders_give_the_same_data_as_an_npz_file(tmp_path):
    root = tmp_path / "mine"
    save_folders(root / "Train", X, Y, names=("1", "2", "3"))
    save_folders(root / "test", X[::5], Y[::5], names=("1", "2", "3"))
    (root / "Train" / ".ipynb_checkpoints").mkdir()
    for litter in ".DS_Store", "._00.PNG", "Thumbs.db", "notes.txt":
        (root / "Train" / "1" / litter).write_text("litter")
    assert load(root).digest == load_npz(tmp_path).digest


def test_validation_images_are_the_test_set_only_where_there_is_no_other(tmp_path):
    root, names, expected = tmp_path / "mine", ("1", "2", "3"), load_npz(tmp_path).digest
    save_folders(root / "training", X, Y, names)
    with pytest.raises(InputError, match="training as the path"):
        load(root)
    save_folders(root / "val", X[::5], Y[::5], names)
    with pytest.warns(RuntimeWarning, match="no test images"):
        assert load(root).digest == expected
    (root / "val").rename(root / "testing")
    save_folders(root / "val", X[1::5], Y[1::5], names)
    with pytest.warns(RuntimeWarning, match="not read.*: val"):
        assert load(root).digest == expected
    with pytest.warns(RuntimeWarning, match="not read.*: x_val$"):
        assert load_npz(tmp_path, x_val=X, y_val=Y).digest == expected


def test_arrays_without_a_test_split_are_divided_as_a_folder_is(tmp_path):
    save_folders(tmp_path / "mine", X, Y, names=("0", "1", "train"))
    np.savez(tmp_path / "mine.npz", images=X, labels=Y)
    assert load(tmp_path / "mine.npz").digest == load(tmp_path / "mine").digest


def test_a_linked_class_that_links_back_takes_in_no_other_class(tmp_path):
    save_folders(root := tmp_path / "mine", X, Y)
    expected = load(root).digest
    (root / "9").symlink_to((root / "9").rename(tmp_path / "elsewhere"))
    (root / "9" / "back").symlink_to(root)
    Image.fromarray(X[0]).save(root / "loose.png")
    with pytest.warns(RuntimeWarning, match=r"above: 9/back|no class.*loose\.png") as told:
        assert load(root).digest == expected
    assert len(told) == 2


def test_a_folder_per_class_is_split_by_class(tmp_path):
    save_folders(tmp_path, X, Y)
    data = load(tmp_path, size=16, split_by="position")
    assert data.class_names == ("2", "9", "10")
    assert data.image_shape == (3, 16, 16)
    assert (data.y_train.bincount().tolist(), data.y_test.bincount().tolist()) == ([8] * 3, [2] * 3)


def test_rotation_tags_and_deep_grey_images_are_honoured(tmp_path):
    for part in "train", "test":
        for name in "ab":
            (tmp_path / part / name).mkdir(parents=True)
        tags = Image.Exif()
        tags[0x0112] = 6
        Image.fromarray(np.rot90(X[0])).save(tmp_path / part / "a" / "turned.png", exif=tags)
        Image.fromarray(X[1, ..., 0].astype(np.uint16) * 257).save(tmp_path / part / "b" / "deep.png")
    np.testing.assert_array_equal(load(tmp_path).x_train, [X[0], X[1, ..., :1].repeat(3, 2)])


def test_bad_paths_are_refused(tmp_path, monkeypatch):
    with pytest.raises(MissingDataError, match="does not exist"):
        load(tmp_path / "absent")
    with pytest.raises(InputError, match="no class folders"):
        load(tmp_path)
    save_folders(tmp_path, X, Y)
    (tmp_path / "9" / "cut.jpg").write_text("<html>")
    with pytest.raises(InputError, match=r"cut\.jpg"):
        load(tmp_path)
    with pytest.raises(InputError, match="npz file"):
        load(tmp_path / "9" / "cut.jpg")
    with pytest.raises(InputError, match="size has no effect"):
        load(tmp_path / "9" / "cut.jpg", size=64)
    with pytest.raises(InputError, match="the limit is 1 GiB"):
        load(tmp_path, size=10_000)
    monkeypatch.setattr("ebmlab.data.images.MAX_BYTES", 1000)
    with pytest.raises(InputError, match="the limit"):
        load_npz(tmp_path)


def test_validation_data_comes_from_the_training_images_alone(tmp_path):
    data = load_npz(tmp_path, x_test=X[::5] * 0).for_validation(0.3)
    assert data.y_test.unique().tolist() == data.y_train.unique().tolist() == [0, 1, 2]
    by_position = load(tmp_path / "mine.npz", split_by="position").for_validation(0.3)
    assert by_position.y_test.bincount().tolist() == [3] * 3
    images = torch.cat([data.x_train, data.x_test]).numpy()
    assert sorted(image.tobytes() for image in images) == sorted(image.tobytes() for image in X)


def test_real_mnist(real_data):
    data = LabelledMnist().load(real_data("MNIST/raw"))
    assert (len(data.x_train), data.image_shape, data.y_train[:4].tolist()) == (
        60_000,
        (1, 28, 28),
        [5, 0, 4, 1],
    )
