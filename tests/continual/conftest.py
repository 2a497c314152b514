"""Fixtures for the tests of continual learning."""

import numpy as np
import pytest

from ebmlab.data.images import LabelledImages


@pytest.fixture
def make_data():
    """Return a function that makes noisy copies of one random picture for each class."""

    def make(classes=6, each=20, side=12, channels=3, noise=60):
        rng = np.random.default_rng(0)
        pictures = rng.integers(256, size=(classes, side, side, channels))
        arrays = []
        for count in each, 8:
            labels = rng.permutation(np.arange(classes * count) % classes)
            images = rng.normal(pictures[labels], noise).clip(0, 255).astype(np.uint8)
            arrays += [images, labels]
        return LabelledImages.from_arrays("pictures", *arrays)

    return make
