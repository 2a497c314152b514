"""The feature cache computes each image once, and survives interruption, parallel runs and damage."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ebmlab.continual.feature_cache import CHUNK_IMAGES, FeatureCache
from ebmlab.errors import InputError

IMAGES = torch.randint(256, (600, 4, 2, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def plain(images):
    """Compute features that depend on both the pixels and the shape."""
    return images.flatten(1, 2).float().mean(1) + images.shape[1]


class Counted:
    """Computes `plain`, counts the images, and is interrupted once it has computed `limit` of them."""

    def __init__(self, limit=10**6):
        self.count = 0
        self.limit = limit

    def __call__(self, images):
        if self.count >= self.limit:
            raise KeyboardInterrupt
        self.count += len(images)
        return plain(images)


@pytest.fixture
def cache(tmp_path):
    return FeatureCache(tmp_path / "new" / "key.sqlite")


def test_each_image_is_computed_once_in_any_order(cache):
    compute = Counted()
    for rows in torch.arange(100).repeat(2), torch.arange(600).flip(0), torch.arange(0, 600, 7):
        assert torch.equal(cache(IMAGES[rows], compute), plain(IMAGES[rows]))
    assert compute.count == 600


def test_another_pixel_or_shape_is_another_image(cache):
    cache(IMAGES[:5], plain)
    edited = IMAGES[:5].clone()
    edited[2, 0, 0, 0] += 1
    for images in edited, IMAGES[:5].view(5, 2, 4, 3):
        assert torch.equal(cache(images, plain), plain(images))


def test_a_stopped_run_keeps_its_whole_chunks(cache):
    with pytest.raises(KeyboardInterrupt):
        cache(IMAGES, Counted(limit=CHUNK_IMAGES))
    compute = Counted()
    assert torch.equal(cache(IMAGES, compute), plain(IMAGES))
    assert compute.count == 600 - CHUNK_IMAGES


def test_parallel_runs_share_the_work(cache):
    computes = [Counted() for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda compute: FeatureCache(cache.path)(IMAGES, compute), computes))
    assert all(torch.equal(result, plain(IMAGES)) for result in results)
    assert sum(compute.count for compute in computes) == 600


def test_damage_never_becomes_a_feature(cache):
    cache(IMAGES[:5], plain)
    with sqlite3.connect(cache.path) as database:
        database.execute("UPDATE features SET vector = zeroblob(12) WHERE rowid = 3")
    database.close()
    compute = Counted()
    assert torch.equal(cache(IMAGES[:5], compute), plain(IMAGES[:5]))
    assert compute.count == 1
    cache.path.write_bytes(b"no database" * 100)
    with pytest.raises(InputError, match="may be deleted"):
        cache(IMAGES[:5], plain)
