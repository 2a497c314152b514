"""Cache a backbone's features on disk.

Each image is looked up by its hash, so runs share features whatever their seed or order of tasks.
"""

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

# Features are stored after every chunk of this many images, so a killed run loses at most one chunk.
CHUNK_IMAGES = 250
BUSY_TIMEOUT_SECONDS = 600
STORED_DTYPE = "<f4"


class FeatureCache:
    """Keeps one feature vector for each image in an SQLite file, which parallel runs can share.

    The cache knows nothing about the network. The caller must therefore choose a `path` that changes
    whenever anything other than the images would change the features.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def __call__(self, images: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the `(N, D)` float32 features of `images`, on the CPU.

        `compute` maps a batch of images to their features. It is called only for those not yet stored.
        """
        locks = self.path.with_name("locks")
        locks.mkdir(parents=True, exist_ok=True)
        features = []
        for chunk in images.cpu().split(CHUNK_IMAGES):
            shape = str(tuple(chunk.shape[1:])).encode()
            keys = [hashlib.sha256(shape + image.tobytes()).digest()[:16] for image in chunk.numpy()]
            # The first key selects one of 256 locks. A run that needs the same chunk waits instead of
            # repeating the work, and runs that need other chunks seldom block each other.
            with FileLock(locks / keys[0][:1].hex()):
                stored = self._read(keys)
                missing_rows = {key: row for row, key in enumerate(keys) if key not in stored}
                if missing_rows:
                    self._write(list(missing_rows), compute(chunk[list(missing_rows.values())]))
                    # Another run may have stored an image first, with other rounding. All use that version.
                    stored = self._read(keys)
            vectors = [np.frombuffer(stored[key], STORED_DTYPE) for key in keys]
            features.append(torch.from_numpy(np.stack(vectors)))
        return torch.cat(features)

    def _read(self, keys: list[bytes]) -> dict[bytes, bytes]:
        """Return the stored vectors of these keys. Any whose checksum is wrong is deleted instead."""
        placeholders = ",".join("?" for _ in keys)
        query = f"SELECT image, vector, crc FROM features WHERE image IN ({placeholders})"
        with self._transaction() as database:
            rows = database.execute(query, keys).fetchall()
            intact = {key: vector for key, vector, crc in rows if zlib.crc32(key + vector) == crc}
            damaged = [(key,) for key, _, _ in rows if key not in intact]
            database.executemany("DELETE FROM features WHERE image = ?", damaged)
        return intact

    def _write(self, keys: list[bytes], features: Tensor) -> None:
        """Store one row of `features` for each key, unless the key is already present."""
        vectors = (row.tobytes() for row in features.cpu().numpy().astype(STORED_DTYPE))
        rows = [(key, vector, zlib.crc32(key + vector)) for key, vector in zip(keys, vectors, strict=True)]
        with self._transaction() as database:
            database.executemany("INSERT OR IGNORE INTO features VALUES (?, ?, ?)", rows)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """Open the database for one transaction, and create it if it does not exist."""
        try:
            with closing(sqlite3.connect(self.path, timeout=BUSY_TIMEOUT_SECONDS)) as database, database:
                # A page of the default size would hold only one vector, and be half empty.
                database.execute("PRAGMA page_size = 32768")
                database.execute("CREATE TABLE IF NOT EXISTS features (image BLOB UNIQUE, vector BLOB, crc)")
                yield database
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"the feature cache {self.path} cannot be used: {error}. "
                "It may be deleted, and the features will then be computed again."
            ) from None
