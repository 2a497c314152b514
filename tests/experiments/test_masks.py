"""An inpainting mask marks what its author drew, in every usual form."""

import numpy as np
import pytest
import torch
from PIL import Image

from ebmlab.errors import InputError
from ebmlab.inference.masks import read_mask

IMAGE = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
HOLE = np.zeros((16, 16), bool)
HOLE[4:8, 4:10] = True


def layer(colour, where, opacity=255):
    pixels = np.zeros((*where.shape, 4), np.uint8)
    pixels[where] = (*colour, opacity)
    return pixels


def erased(image, where):
    return np.dstack([image, np.full(where.shape, 255, np.uint8)]) * ~where[..., None]


def palette(colours, **info):
    image = Image.fromarray(HOLE.astype(np.uint8))
    image.putpalette(colours)
    image.info |= info
    return image


def enlarged(array):
    return array.repeat(3, 0).repeat(3, 1)


PICTURES = {
    "white on black": Image.fromarray(HOLE * np.uint8(255)),
    "0 and 1": Image.fromarray(HOLE.astype(np.uint8)),
    "16 bits": Image.fromarray(HOLE * np.uint16(65535)),
    "1 bit": Image.fromarray(HOLE),
    "dark red in a palette": palette([0, 0, 0, 100, 0, 0]),
    "a palette with transparency": palette([255, 255, 255, 0, 0, 0], transparency=0),
    "a red stroke": Image.fromarray(layer((255, 0, 0), HOLE)),
    "a black stroke": Image.fromarray(layer((0, 0, 0), HOLE)),
    "a faint white stroke": Image.fromarray(layer((255, 255, 255), HOLE, 90)),
    "two colours": Image.fromarray(
        layer((255, 0, 0), HOLE) | layer((0, 255, 0), HOLE & np.eye(16, dtype=bool))
    ),
    "an erased hole": Image.fromarray(erased(IMAGE, HOLE)),
    "a larger hole": Image.fromarray(enlarged(erased(IMAGE, HOLE))),
    "a larger mask": Image.fromarray(enlarged(HOLE)),
    "a smaller mask": Image.fromarray(HOLE[::2, ::2]),
}
ARRAYS = {
    "boolean": HOLE,
    "integers": HOLE.astype(int),
    "floats": HOLE.astype(float)[None],
    "signed": 2.0 * HOLE[..., None] - 1,
    "numbered regions": HOLE * np.arange(16).clip(5, 7) - 4 * HOLE,
    "channels first": HOLE[None, None].repeat(3, 1),
    "a layer of floats": layer((0, 0, 255), HOLE) / 255,
}


@pytest.mark.parametrize("name", PICTURES)
def test_a_picture_marks_the_hole(name, tmp_path):
    # The enlarged copy is of an image that was smooth enough to survive resizing.
    image = (
        IMAGE if name != "a larger hole" else np.asarray(Image.fromarray(enlarged(IMAGE)).resize((16, 16)))
    )
    PICTURES[name].save(tmp_path / "mask.png")
    for mask in (tmp_path / "mask.png", PICTURES[name]):
        np.testing.assert_array_equal(read_mask(mask, image, (16, 16)), HOLE)


@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_marks_the_hole(name, tmp_path):
    array = ARRAYS[name]
    np.save(tmp_path / "mask.npy", array)
    np.savez(tmp_path / "mask.npz", array)
    for mask in (array, torch.tensor(array), tmp_path / "mask.npy", tmp_path / "mask.npz"):
        np.testing.assert_array_equal(read_mask(mask, IMAGE, (16, 16)), HOLE)


def test_a_mask_may_cover_most_of_the_image():
    for mask in (~HOLE, erased(IMAGE, ~HOLE), layer((255, 0, 0), ~HOLE)):
        np.testing.assert_array_equal(read_mask(mask, IMAGE, (16, 16)), ~HOLE)


def test_a_mask_is_cropped_with_its_image_and_a_thin_stroke_survives():
    mask = np.zeros((160, 320), bool)
    mask[45, 80 + 40 : 80 + 100] = True
    expected = np.zeros((16, 16), bool)
    expected[4, 4:10] = True
    np.testing.assert_array_equal(read_mask(mask, IMAGE, (64, 32)), expected)


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (layer((0, 0, 0), ~HOLE), "unclear whether"),
        (erased(255 - IMAGE, HOLE), "unclear whether"),
        (erased(255 - IMAGE, ~HOLE), "unclear whether"),
        (IMAGE[..., 0], "looks like a picture"),
        (np.where(HOLE[..., None], [255, 0, 0], 255), "a dark part and a light one"),
        (np.zeros((16, 16)), "a dark part and a light one"),
        (np.where(HOLE, np.nan, 0), "NaN"),
        (HOLE[:8], "line up"),
        (np.stack([HOLE, HOLE]), "one mask"),
    ],
)
def test_what_is_ambiguous_is_refused(mask, cause):
    with pytest.raises(InputError, match=cause):
        read_mask(mask, IMAGE, (16, 16))
