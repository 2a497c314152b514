import hashlib
import pickle
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
from torchvision.datasets import CIFAR10

from ebmlab.data.cifar import Cifar10, Cifar100
from ebmlab.errors import InputError, MissingDataError

IMAGES = np.random.default_rng(0).integers(256, size=(10, 32, 32, 3), dtype=np.uint8)


@pytest.fixture
def published(tmp_path, monkeypatch):
    """A folder with a ten-image CIFAR-10 in the publisher's format, whose checksums torchvision expects."""
    root = tmp_path / "published"
    folder = root / CIFAR10.base_folder
    folder.mkdir(parents=True)

    def md5(path):
        return hashlib.md5(Path(path).read_bytes()).hexdigest()

    batch = {"data": IMAGES.transpose(0, 3, 1, 2).reshape(10, -1), "labels": list(range(10))}
    (folder / "batch").write_bytes(pickle.dumps(batch))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
    archive = shutil.make_archive(str(root / "cifar-10-python"), "gztar", root, folder.name)
    for name in "train_list", "test_list":
        monkeypatch.setattr(CIFAR10, name, [["batch", md5(folder / "batch")]])
    monkeypatch.setitem(CIFAR10.meta, "md5", md5(folder / "batches.meta"))
    monkeypatch.setattr(CIFAR10, "tgz_md5", md5(archive))
    return root


def test_torchvisions_folder_is_read_and_checked(published):
    np.testing.assert_array_equal(Cifar10(urls=()).load(published).x_train, IMAGES)
    (published / CIFAR10.base_folder / "batch").write_bytes(b"cut")
    with pytest.raises(InputError, match="incomplete or damaged"):
        Cifar10(urls=()).load(published)


def test_a_missing_archive_is_downloaded_once(published, tmp_path, monkeypatch):
    monkeypatch.delattr("tarfile.TarFile.extractall")  # before Python 3.11.4, it has no safe form
    monkeypatch.setenv("EBMLAB_OFFLINE", "0")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=published)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/{CIFAR10.filename}"
            data = Cifar10(urls=(url,)).load(tmp_path / "data")
        finally:
            server.shutdown()
    np.testing.assert_array_equal(data.x_test, IMAGES)
    assert Cifar10(urls=()).load(tmp_path / "data").digest == data.digest
    (tmp_path / "data" / CIFAR10.filename).write_bytes(b"cut")
    with pytest.raises(InputError, match="checksum is wrong"):
        Cifar10(urls=()).load(tmp_path / "data")


def test_the_classes_have_names_that_the_two_sets_do_not_share(published):
    names = Cifar10(urls=()).load(str(published)).class_names
    assert (len(names), names[3]) == (10, "cat")
    assert len({*names, *Cifar100.names.split()}) == 110


def test_missing_or_other_data_is_refused(tmp_path):
    with pytest.raises(MissingDataError, match=r"cifar100\.npz"):
        Cifar100(urls=()).load(tmp_path)
    np.savez(tmp_path / "cifar10.npz", x_train=IMAGES, y_train=range(10), x_test=IMAGES, y_test=range(10))
    with pytest.raises(InputError, match="is not CIFAR-10"):
        Cifar10(urls=()).load(tmp_path)


def test_real_cifar10(real_data):
    data = Cifar10().load(real_data("cifar10.npz"))
    assert data.y_train[:10].tolist() == [6, 9, 9, 4, 1, 1, 2, 7, 8, 3]
