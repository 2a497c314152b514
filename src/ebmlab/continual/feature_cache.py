"""A trunk's features on disk, under the digest of each image, for every run and order of tasks to share."""

import hashlib
import sqlite3
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from ebmlab.errors import InputError

CHUNK = 250  # images: the most that a killed run loses
BUSY_SECONDS = 600


class FeatureCache:
    """One SQLite file. Its name must change with all that decides the features, other than the images."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __call__(self, images: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """`(n, d)` float32 features on the CPU. `compute` gets the images that no run has stored yet."""
        locks = self.path.with_name("locks")
        locks.mkdir(parents=True, exist_ok=True)
        features = []
        for chunk in images.cpu().split(CHUNK):
            shape = str(tuple(chunk.shape[1:])).encode()
            keys = [hashlib.sha256(shape + image.tobytes()).digest()[:16] for image in chunk.numpy()]
            # A run that is at the same images waits for them. One that is at others goes on.
            with FileLock(locks / keys[0][:1].hex()):
                found = self._read(keys)
                if lacking := {key: row for row, key in enumerate(keys) if key not in found}:
                    self._write(list(lacking), compute(chunk[list(lacking.values())]))
                    found = self._read(keys)  # the first to store an image decides its rounding for all
            features.append(torch.from_numpy(np.stack([np.frombuffer(found[key], "<f4") for key in keys])))
        return torch.cat(features)

    def _read(self, keys: list[bytes]) -> dict[bytes, bytes]:
        with self._opened() as database:
            query = f"SELECT image, vector, crc FROM features WHERE image IN ({','.join('?' * len(keys))})"
            rows = database.execute(query, keys).fetchall()
            sound = {key: vector for key, vector, crc in rows if zlib.crc32(key + vector) == crc}
            damaged = [(key,) for key, _, _ in rows if key not in sound]
            database.executemany("DELETE FROM features WHERE image = ?", damaged)
        return sound

    def _write(self, keys: list[bytes], features: Tensor) -> None:
        vectors = (row.tobytes() for row in features.cpu().numpy().astype("<f4"))
        rows = [(key, vector, zlib.crc32(key + vector)) for key, vector in zip(keys, vectors, strict=True)]
        with self._opened() as database:
            database.executemany("INSERT OR IGNORE INTO features VALUES (?, ?, ?)", rows)

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        """For one transaction."""
        try:
            with closing(sqlite3.connect(self.path, timeout=BUSY_SECONDS)) as database, database:
                database.execute("PRAGMA page_size = 32768")  # a default page is half empty with one vector
                database.execute("CREATE TABLE IF NOT EXISTS features (image BLOB UNIQUE, vector BLOB, crc)")
                yield database
        except sqlite3.DatabaseError as error:
            raise InputError(f"{self.path}: {error}. It is only a cache, and may be deleted.") from None
