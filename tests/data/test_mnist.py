import gzip
import hashlib
import struct
import zlib

import numpy as np
import pytest
import torch
import torchvision

from ebmlab.data import Mnist, mnist
from ebmlab.errors import InputError, MissingDataError


@pytest.fixture
def tiny(monkeypatch):
    """Four small idx files in place of MNIST's: name -> (array, content, archive)."""
    files, random = {}, np.random.default_rng(0)
    for name, (shape, *_) in dict(mnist.FILES).items():
        array = random.integers(0, 256, (6, *shape[1:]), np.uint8)
        content = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
        files[name] = (array, content, archive := gzip.compress(content))
        monkeypatch.setitem(
            mnist.FILES, name, (array.shape, hashlib.md5(archive).hexdigest(), zlib.crc32(content))
        )
    return files


def assert_reads(folder, files, mirrors=()):
    for found, (expected, *_) in zip(mnist.read_mnist(folder, mirrors), files.values(), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("folder", ["MNIST/raw", "MNIST", "."])
@pytest.mark.parametrize("form", ["plain", "gzipped", "dotted"])
def test_every_layout_reads_the_same_and_nothing_is_written(tiny, tmp_path, folder, form):
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    for name, (_, content, archive) in tiny.items():
        spelling = {"plain": name, "gzipped": f"{name}.gz", "dotted": name.replace("-idx", ".idx")}[form]
        (tmp_path / folder / spelling).write_bytes(archive if form == "gzipped" else content)
    before = set(tmp_path.rglob("*"))
    assert_reads(tmp_path, tiny)
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        ("", lambda content, _: content[:-1]),
        ("", lambda content, _: content + b"\n"),
        ("", lambda content, _: content[:-1] + bytes([content[-1] ^ 1])),
        (".gz", lambda _, archive: archive[:-30]),
        (".gz", lambda *_: b"<html>403</html>"),
        (".gz", lambda *_: b""),
    ],
)
def test_a_corrupt_file_is_named_kept_and_never_replaced_by_the_stand_in(tiny, tmp_path, suffix, damage):
    path = tmp_path / f"t10k-images-idx3-ubyte{suffix}"
    path.write_bytes(damage(*tiny["t10k-images-idx3-ubyte"][1:]))
    with pytest.raises(InputError, match=path.name) as caught:
        Mnist(stand_in=True).load(tmp_path)
    assert not isinstance(caught.value, MissingDataError)
    assert path.exists()


def test_a_download_passes_over_bad_mirrors(tiny, server, tmp_path):
    for name, (*_, archive) in tiny.items():
        pages = {"forbidden": 403, "html": b"<html>", "cut": archive[:-9], "good": archive}
        server.pages |= {f"/{mirror}/{name}.gz": page for mirror, page in pages.items()}
    mirrors = [f"{server.url}/{mirror}" for mirror in pages]
    with pytest.raises(MissingDataError, match=r"403.*wrong checksum"):
        mnist.read_mnist(tmp_path, mirrors[:3])
    assert not list((tmp_path / "MNIST/raw").iterdir())
    assert_reads(tmp_path, tiny, mirrors)


def test_offline_opens_no_connection_and_says_what_to_put_where(server, tmp_path, monkeypatch):
    monkeypatch.setenv("EBMLAB_OFFLINE", "1")
    with pytest.raises(MissingDataError) as caught:
        Mnist(mirrors=(server.url,)).load(tmp_path)
    assert all(word in str(caught.value) for word in (*mnist.FILES, str(tmp_path / "MNIST/raw")))
    stand_in = Mnist(stand_in=True, mirrors=(server.url,)).load(tmp_path)
    assert (stand_in.name, stand_in.stands_in_for) == ("scikit-learn digits", "MNIST")
    assert stand_in.train.shape[1:] == (1, 28, 28)
    assert not server.requests


def test_the_checksums_are_torchvisions():
    ours = {f"{name}.gz": md5 for name, (_, md5, _) in mnist.FILES.items()}
    assert ours == dict(torchvision.datasets.MNIST.resources)


def test_real_mnist_equals_torchvisions_reading(real_data):
    folder = real_data("MNIST/raw/train-images-idx3-ubyte")
    data = Mnist().load(folder)
    assert len(data.validation) == 5000
    assert torch.equal(
        torch.cat([data.train, data.validation])[:, 0], torchvision.datasets.MNIST(folder).data
    )
    assert torch.equal(data.test[:, 0], torchvision.datasets.MNIST(folder, train=False).data)
