import numpy as np
import pytest
import torch
from PIL import Image

from ebmlab.data import ImageFile
from ebmlab.errors import InputError

X = np.random.default_rng(0).integers(256, size=(30, 12, 20, 3), dtype=np.uint8)
GREY = X[..., 0]


def load(path, **settings):
    return ImageFile(str(path), **settings).load(path.parent)


def npz(tmp_path, *unnamed, **arrays):
    np.savez(tmp_path / "mine.npz", *unnamed, **arrays)
    return tmp_path / "mine.npz"


def folder(root, images, name="{}.png", **options):
    root.mkdir(parents=True, exist_ok=True)
    for row, image in enumerate(images):
        picture = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        picture.save(root / name.format(row), **options)
    return root


def contents(*splits):
    return sorted(image.permute(1, 2, 0).numpy().tobytes() for image in torch.cat(splits))


def test_every_image_lands_in_one_split_unchanged(tmp_path):
    data = load(npz(tmp_path, images=X), test_share=0.2, split_by="position")
    assert (len(data.train), len(data.validation), data.test.shape) == (21, 3, (6, 3, 12, 20))
    assert contents(data.train, data.validation, data.test) == sorted(image.tobytes() for image in X)


@pytest.mark.parametrize(
    "arrays",
    [
        {"faces": X[::-1]},
        {"X": X / 255, "y": np.array([None] * 30)},
        {"x_train": (X / 127.5 - 1).astype(np.float32).transpose(0, 3, 1, 2), "y_train": np.arange(30)},
        {"images": X.astype(np.int64)},
        {"images": X.astype(np.uint16) * 257},
    ],
)
def test_common_ways_to_save_arrays_give_the_same_data(tmp_path, arrays):
    assert load(npz(tmp_path, **arrays)).digest == load(npz(tmp_path, X)).digest


def test_an_untidy_folder_gives_the_same_data_as_an_npz_file(tmp_path):
    root, turned = tmp_path / "mine", Image.Exif()
    turned[0x0112] = 6
    folder(root, np.rot90(X[:5], axes=(1, 2)), "IMG_{}.PNG", exif=turned)
    folder(root / "deep" / "é r", [Image.fromarray(x).convert("RGBA") for x in X[5:10]])
    folder(root / "album.png", X[10:15], "{}.webp", lossless=True)
    folder(root / "train", X[15:20], "{}.tif")
    (root / "linked").symlink_to(folder(tmp_path / "elsewhere", X[20:], "{}.bmp"))
    folder(root / ".thumbnails", X[:3, :4])
    for litter in (".DS_Store", "._IMG_0.PNG", "Thumbs.db", "labels.h5", "notes.txt", "logo.svg"):
        (root / litter).write_text("litter")
    with pytest.warns(RuntimeWarning, match=r"logo\.svg|\.thumbnails") as told:
        assert load(root).digest == load(npz(tmp_path, X)).digest
    assert len(told) == 2


def test_grey_images_get_one_channel_however_they_were_saved(tmp_path):
    root = folder(tmp_path / "mine", GREY[:10])
    folder(root, GREY[10:20].astype(np.uint16) * 257, "deep{}.png")
    folder(root, [Image.fromarray(x).convert("RGB") for x in GREY[20:25]], "rgb{}.png")
    folder(root, [Image.fromarray(x).convert("P") for x in GREY[25:]], "{}.gif")
    assert load(root).train.shape[1:] == (1, 12, 20)
    assert load(root).digest == load(npz(tmp_path, GREY)).digest


@pytest.mark.parametrize(("background", "level"), [("white", 255), ("black", 0)])
def test_what_is_hidden_under_transparent_pixels_stays_hidden(tmp_path, background, level):
    opaque = X[..., :1] > 99
    rgba = np.concatenate([X, opaque * np.uint8(255)], 3)
    expected = load(npz(tmp_path, np.where(opaque, X, level)))
    for path in (folder(tmp_path / "mine", rgba), npz(tmp_path, rgba)):
        assert load(path, background=background).digest == expected.digest


def test_mixed_and_large_sizes_are_scaled_and_cropped(tmp_path):
    wide = np.zeros((600, 1800, 3), np.uint8)
    wide[:, 500:1300] = (200, 100, 50)
    root = folder(folder(tmp_path / "mine", X), [wide], "photo.jpg")
    with pytest.warns(RuntimeWarning, match=r"almost blank.*photo\.jpg"):
        data = load(root)
    images = torch.cat([data.train, data.validation, data.test]).int()
    assert images.shape == (31, 3, 32, 32)
    assert (images - torch.tensor([200, 100, 50])[:, None, None]).abs().amax((1, 2, 3)).min() <= 2
    assert load(npz(tmp_path, GREY.repeat(6, 2))).train.shape[1:] == (1, 32, 32)
    assert load(npz(tmp_path, X), size=8).digest == load(folder(tmp_path / "plain", X), size=8).digest


def test_given_splits_are_kept(tmp_path):
    for name, images in (
        ("Train/cats", X[:10]),
        ("Train/dogs", X[10:20]),
        ("val", X[20:24]),
        ("test", X[24:]),
    ):
        folder(tmp_path / "mine" / name, images)
    data = load(tmp_path / "mine")
    assert contents(data.test) == sorted(image.tobytes() for image in X[24:])
    assert data.digest == load(npz(tmp_path, x_train=X[:20], x_val=X[20:24], x_test=X[24:])).digest
    with pytest.raises(InputError, match="test_share has no effect"):
        load(tmp_path / "mine", test_share=0.3)
    folder(tmp_path / "mine" / "extra", X[:1])
    with pytest.warns(RuntimeWarning, match="not read.*extra"):
        assert load(tmp_path / "mine").digest == data.digest


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"a": X, "b": X}, "but holds a, b"),
        ({"images": X.reshape(30, -1)}, "has shape"),
        ({"images": X[:0]}, "at least one image"),
        ({"images": X / 50 - 2}, "from -2 to 3.1"),
        ({"images": X * np.nan}, "NaN"),
        ({"images": X[0].repeat(2, 0)}, "first axis"),
        ({"images": GREY.repeat(2, 0)[..., :12].T}, "first axis"),
        ({"images": X.astype(object)}, "plain arrays"),
        ({"images": X[:5]}, "too few images"),
        ({"images": X * 0}, "all the same"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, arrays, cause):
    with pytest.raises(InputError, match=cause):
        load(npz(tmp_path, **arrays))


def test_bad_paths_and_settings_are_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="does not exist"):
        load(tmp_path / "absent")
    with pytest.raises(InputError, match="holds no images"):
        load(tmp_path)
    for settings in ({"size": 129}, {"test_share": 0}, {"test_share": 0.95}):
        with pytest.raises(InputError, match="must be"):
            load(tmp_path, **settings)
    cut = folder(tmp_path / "mine", X) / "7.png"
    cut.write_bytes(cut.read_bytes()[:200])
    with pytest.raises(InputError, match=r"7\.png"):
        load(cut.parent)
    with pytest.raises(InputError, match="npz file"):
        load(cut)
    monkeypatch.setattr("ebmlab.data.images.MAX_BYTES", 1000)
    for path in (npz(tmp_path, X), folder(tmp_path / "whole", X)):
        with pytest.raises(InputError, match="the limit"):
            load(path)
