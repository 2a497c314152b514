"""The one reader of pixels, through both of the classes that use it."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from ebmlab.data import ImageFile, LabelledImageFile
from ebmlab.errors import InputError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")  # nothing may be reported unless expected

GREY = np.random.default_rng(0).integers(256, size=(12, 32, 32), dtype=np.uint8)
MASKS = GREY > 200
INK = MASKS * np.uint8(255)
DEEP = GREY.astype(np.uint16)


def as_set(images):
    return sorted(np.asarray(image, np.uint8).tobytes() for image in images)


@pytest.fixture(params=["unlabelled", "labelled"])
def read(request):
    """Every image's first channel, whichever split it went to."""

    def load(path, **settings):
        if request.param == "labelled":
            data = LabelledImageFile(str(path), **settings).load(path)
            return as_set([*data.x_train[..., 0], *data.x_test[..., 0]])
        data = ImageFile(str(path), **settings).load(path)
        return as_set([*data.train[:, 0], *data.validation[:, 0], *data.test[:, 0]])

    return load


@pytest.fixture
def files(tmp_path):
    def save(images, suffix=".png", **options):
        for row, image in enumerate(images):
            (folder := tmp_path / "mine" / "ab"[row % 2]).mkdir(parents=True, exist_ok=True)
            picture = Image.fromarray(image) if isinstance(image, np.ndarray) else image
            picture.save(folder / f"{row}{suffix}", **options)
        return tmp_path / "mine"

    return save


@pytest.fixture
def npz(tmp_path):
    def save(images, **others):
        np.savez(tmp_path / "mine.npz", images=images, labels=np.arange(len(images)) % 2, **others)
        return tmp_path / "mine.npz"

    return save


@pytest.fixture(params=["tiff", "npz"])
def saved(request, files, npz):
    return npz if request.param == "npz" else lambda images: files(images, ".tif")


def drawings(level, hidden=0):
    colours = np.where(MASKS, level, hidden).astype(np.uint8)
    return np.stack([colours, colours, colours, INK], -1)


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        (DEEP, GREY),
        (DEEP * 257, GREY),
        ((DEEP * 257).astype(">u2"), GREY),
        (DEEP.astype(np.int32) * 257, GREY),
        (np.float32(GREY), GREY),
        (np.float32(GREY / 255), GREY),
        (np.float32(GREY / 255 * 1.002 - 0.001), GREY),
        (np.float32(GREY / 127.5 - 1) * 1.001, GREY),
        (MASKS, INK),
        (np.uint8(MASKS), INK),
        (np.uint16(MASKS), INK),
    ],
)
def test_usual_ranges_need_no_setting(read, saved, images, expected):
    assert read(saved(images)) == as_set(expected)


HOT = DEEP * 16
HOT[0, 0, 0] = 65535


@pytest.mark.parametrize(
    ("images", "black", "white"),
    [
        (DEEP * 4, 0, 1020),
        (DEEP * 16, 0, 4080),
        (DEEP * 64, 0, 16320),
        (DEEP + 30_000, 30_000, 30_255),
        (np.int32(GREY) * 8 - 1024, -1024, 1016),
        (GREY // 17, 0, 15),
        (np.float32(GREY / 255 - 0.5), -0.5, 0.5),
        (np.float32((GREY / 255 - 0.125) / 0.3125), -0.4, 2.8),
        (np.float32(GREY / 255**2), 0, 1 / 255),
    ],
)
def test_any_other_range_stops_until_it_is_given(read, saved, images, black, white):
    with pytest.raises(InputError, match="pixel_range"):
        read(path := saved(images))
    expected = ((images.astype(float) - black) / (white - black) * 255).round()
    assert read(path, pixel_range=(black, white)) == as_set(expected)


def test_a_hot_pixel_sets_no_range_and_clipping_is_reported(read, saved):
    with pytest.raises(InputError, match="pixel_range"):
        read(path := saved(HOT))
    with pytest.warns(RuntimeWarning, match=r"clipped.*(0\.tif|\[0\])$"):
        assert read(path, pixel_range=(0, 4080)) == as_set(np.minimum(HOT // 16, 255))


def test_one_image_in_another_scale_is_named(read, files):
    with pytest.raises(InputError, match=r"11\.png would be almost blank"):
        read(files([*INK[:11], np.uint8(MASKS[11])]))
    with pytest.warns(RuntimeWarning, match=r"faint.*11\.png"):
        read(files([*DEEP[:11] * 257, DEEP[11] * 16]))
    assert read(files([*GREY[:6], *DEEP[6:] * 16]), pixel_range=(0, 4080)) == as_set(GREY)


def test_splits_may_differ_in_scale_unless_that_is_ambiguous(read, npz):
    test = {"y_test": np.arange(4) % 2, "x_test": GREY[8:] / 255}
    assert read(npz(np.float64(GREY[:8]), **test)) == as_set(GREY)
    with pytest.raises(InputError, match="pixel_range"):
        read(npz(GREY[:8] / 127.5 - 1, **test))


def save_deep_colour(path, grey):
    """A 16-bit RGB PNG, which Pillow cannot write."""
    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in grey)
    chunks = b"IHDR" + struct.pack(">2I5B", 32, 32, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def test_deep_colour_is_read_only_if_its_top_bits_hold_the_picture(read, files):
    root = files(GREY)
    save_deep_colour(root / "a" / "0.png", DEEP[0] * 257)
    assert read(root) == as_set(GREY)
    save_deep_colour(root / "a" / "0.png", DEEP[0] * 64)
    for settings in ({}, {"pixel_range": (0, 16320)}):
        with pytest.raises(InputError, match=r"top 8 bits.*0\.png"):
            read(root, **settings)


def palette(mask):
    image = Image.frombytes("P", (32, 32), np.uint8(mask).tobytes())
    image.putpalette([0] * 6)
    return image


@pytest.mark.parametrize(
    ("images", "options"),
    [
        (drawings(0), {}),
        (drawings(0)[..., 2:], {}),
        ([palette(mask) for mask in MASKS], {"transparency": 0}),
        ([palette(mask) for mask in MASKS], {"transparency": 0, "suffix": ".gif"}),
        (np.uint8(~MASKS), {"transparency": 1}),
        (drawings(0, hidden=1)[..., :3], {"transparency": (1, 1, 1)}),
        (np.uint16(~MASKS), {"transparency": 1}),
    ],
)
def test_black_drawings_show_on_white_however_their_transparency_is_stored(read, files, images, options):
    assert read(files(images, **options)) == as_set(255 - INK)


@pytest.mark.parametrize("scale", [1, 1 / 255, np.array([1, 1, 1, 1 / 255])])
def test_a_fourth_channel_is_opacity_in_any_usual_range(read, npz, scale):
    assert read(npz(drawings(51) * scale)) == as_set(np.where(MASKS, 51, 255))


def test_no_drawing_vanishes_into_its_background(read, files):
    with pytest.warns(RuntimeWarning, match="are black"):
        assert read(files(drawings(250))) == as_set(MASKS * 250)
    with pytest.warns(RuntimeWarning, match="are black"):  # on white, only the soft edges would show
        assert read(files(np.stack([GREY] * 4, -1))) == as_set((GREY / 255 * GREY).round())
    with pytest.raises(InputError, match="background"):
        read(files(drawings(0)), background="black")
    mixed = files([*drawings(0)[:11], drawings(255)[11]])
    with pytest.raises(InputError, match=r"11\.png.*background"):
        read(mixed)
    assert read(mixed, background="grey") == as_set([*~MASKS[:11] * 128, np.where(MASKS[11], 255, 128)])


def test_an_alpha_channel_left_at_zero_hides_nothing(read, files):
    assert read(files(np.stack([GREY, GREY, GREY, GREY * 0], -1))) == as_set(GREY)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_rotation_tags_are_applied_once(read, files, suffix):
    (tags := Image.Exif())[0x0112] = 6
    assert read(files(np.rot90(GREY, axes=(1, 2)), suffix, exif=tags)) == as_set(GREY)


@pytest.mark.parametrize("suffix", [".tif", ".gif", ".png"])
def test_files_with_several_frames_stop_until_it_is_said_which(read, files, suffix):
    first, *others = map(Image.fromarray, GREY[9:])
    first.save((root := files(GREY[:9])) / "a" / f"stack{suffix}", save_all=True, append_images=others)
    with pytest.raises(InputError, match=f"stack{suffix}.*frames"):
        read(root)
    assert read(root, frames="first") == as_set(GREY[:10])
    assert read(root, frames="all") == as_set(GREY)


def test_links_are_followed_and_no_folder_is_read_twice(read, files, tmp_path):
    root = files(GREY[:10])
    (outside := tmp_path / "outside" / "deep").mkdir(parents=True)
    Image.fromarray(GREY[10]).save(outside / "10.png")
    Image.fromarray(GREY[11]).save(outside / "no suffix", "PNG")
    (root / "a" / "more").symlink_to(outside.parent)
    assert read(root) == as_set(GREY)
    for link, target in (("same", outside), ("up", root), ("parent", tmp_path)):
        (root / "a" / link).symlink_to(target)
    with pytest.warns(RuntimeWarning, match="above: a/parent, a/up$|already read: a/same$") as told:
        assert read(root) == as_set(GREY)
    assert len(told) == 2


def test_a_broken_link_stops_the_reading(read, files):
    ((root := files(GREY)) / "a" / "unmounted").symlink_to(root / "absent")
    with pytest.raises(InputError, match="unmounted"):
        read(root)


def test_what_belongs_to_no_split_is_named(read, files, npz):
    root = files(GREY[:8])
    (top := root.with_name("top")).mkdir()
    root.rename(top / "train")
    files(GREY[8:]).rename(top / "test")
    Image.fromarray(GREY[0]).save(top / "loose.png")
    with pytest.warns(RuntimeWarning, match=r"not read.*loose\.png"):
        assert read(top) == as_set(GREY)
    with pytest.warns(RuntimeWarning, match="not read.*: held_out$"):
        assert read(npz(GREY, held_out=GREY[:4])) == as_set(GREY)


def test_all_damaged_files_are_named_at_once(read, files):
    root = files(GREY)
    (root / "a" / "0.png").write_bytes((root / "a" / "0.png").read_bytes()[:200])
    (root / "b" / "1.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"0\.png.*1\.png"):
        read(root)


@pytest.mark.parametrize("settings", [{"pixel_range": (1, 1)}, {"background": "pink"}, {"frames": 2}])
def test_bad_settings_are_named(read, files, settings):
    with pytest.raises(InputError, match=f"{next(iter(settings))} must be"):
        read(files(GREY), **settings)
