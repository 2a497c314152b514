"""Multilabel data ready for training: a user's file, or one of the Mulan benchmark sets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ebmlab.data.scaling import sparse_aware_scales
from ebmlab.errors import InputError, MissingDataError
from ebmlab.files.arrays import digest
from ebmlab.files.download import download
from ebmlab.files.preprocessing import Preprocessing, rescale
from ebmlab.files.tables import read_tables
from ebmlab.files.tables.table import ParsedTable
from ebmlab.randomness import stream_seed

TEST_SHARE = 0.2
GITHUB = "https://raw.githubusercontent.com"
MULAN = f"{GITHUB}/tsoumakas/mulan/43f6389095ad71984264db4387a8074b22bc7d4a/data/multi-label"
SUBSET = f"{GITHUB}/YoungHJung/OnlineMLRBoostingWithVFDT/83eab85bfe99a8486ea3e6470dd5a679786b08c6/data"
SUBSET_FILES = {
    "mediamill_subset-train.arff": "mediamill_reduced/mediamill-train.arff",
    "mediamill_subset-test.arff": "mediamill_reduced/mediamill-test.arff",
    "mediamill_subset.xml": "mediamill/mediamill.xml",
}
# The rows of each file, then the numbers of features and labels.
SHAPES = {
    "yeast": ((1500, 917), 103, 14),
    "scene": ((1211, 1196), 294, 6),
    "birds": ((322, 323), 260, 19),
    "emotions": ((391, 202), 72, 6),
    "cal500": ((502,), 68, 174),
    "mediamill": ((30993, 12914), 120, 101),
    "mediamill_subset": ((1500, 500), 120, 101),
}
SHA256_PREFIXES = {
    "birds-test.arff": "51ba6326d65ccdd7c755b6461280eb6d",
    "birds-train.arff": "8f215db6ee163149901e753977f631ba",
    "birds.xml": "0f4ea547b2b3d538c8402662daf689e0",
    "cal500.arff": "cfe6097ba5fd6e8584e54911ab9783dc",
    "cal500.xml": "877e128531268d7661faa3e44f7bb43c",
    "emotions-test.arff": "f13d4b746b7b5c8eb484bd751d6ac463",
    "emotions-train.arff": "bbe704106c79bb8fb99c1d1d2e9bde08",
    "emotions.xml": "dbce8e6ccbbb2fcbfd9e9edbb230d7ed",
    "mediamill_subset-test.arff": "7594040bfe35e09f674d1c15727d978f",
    "mediamill_subset-train.arff": "f4a562d2b78f5daedeafabc0747542ed",
    "mediamill_subset.xml": "398a38599da3f390f4247e08c81c2838",
    "scene-test.arff": "ea38d20296b3ff7e220f477a3b802a9b",
    "scene-train.arff": "b53ba93bdf412de922e3960389bcee24",
    "scene.xml": "55d8b247b949ad5c52e5a73d8c6775ec",
    "yeast-test.arff": "4aaac102bff9669a765bf0b378602e5c",
    "yeast-train.arff": "e759dc991ff54694a4ff9c4314f3be0d",
    "yeast.xml": "c3056cc26444b5158b1588d1b73bec9c",
}


@dataclass(frozen=True, eq=False)
class MultilabelData:
    """Finite features (rows, d) and labels (rows, k) of 0 and 1, all float32.

    `dropped_train` and `dropped_test` count the rows that were left out for having no label.
    """

    name: str
    x_train: NDArray[np.float32]
    y_train: NDArray[np.float32]
    x_test: NDArray[np.float32]
    y_test: NDArray[np.float32]
    label_names: tuple[str, ...]
    dropped_train: int
    dropped_test: int
    digest: str
    preprocessing: Preprocessing

    def for_validation(self, share: float = 0.2) -> "MultilabelData":
        """The set for tuning: a fixed share of the training rows replaces the test rows."""
        x, y, held = self.x_train, self.y_train, _held_out(len(self.x_train), share, "validation rows")
        if not 0 < held.sum() < len(held):
            raise InputError(f"{self.name} has too few training rows to hold some out for validation.")
        return replace(self._split(x, y, held), name=f"{self.name} (validation)")

    def folds(self, count: int, seed: int) -> Iterator["MultilabelData"]:
        """Training and test rows together, shuffled into parts that are each the test set once."""
        x, y = np.concatenate([self.x_train, self.x_test]), np.concatenate([self.y_train, self.y_test])
        parts = _ranks(len(x), seed, "folds") % count
        return (self._split(x, y, parts == part) for part in range(count))

    def _split(self, x: NDArray[Any], y: NDArray[Any], held: NDArray[np.bool_]) -> "MultilabelData":
        parts = replace(self, x_train=x[~held], y_train=y[~held], x_test=x[held], y_test=y[held])
        return replace(parts, dropped_train=0, dropped_test=0)


@dataclass(frozen=True)
class MultilabelFile:
    """A user's file, with `test_path` or else a fixed `test_share` of its rows (0.2) as the test set.

    `labels`, `format`, `decimal`, `nominal` and `ignore` are those of `read_multilabel`.
    Without `standardise_sparse`, a column that is 0/1 or mostly zero is scaled by its nonzero values.
    """

    kind: ClassVar[str] = "multilabel data"
    provenance: ClassVar[tuple[str, ...]] = ("path", "test_path")

    path: str
    labels: int | str | Sequence[str | int] | None = None
    test_path: str | None = None
    test_share: float | None = None
    drop_unlabelled: bool = False
    standardise: bool = True
    format: str | None = None
    decimal: str | None = None
    nominal: Sequence[str] = ()
    ignore: Sequence[str] = ()
    standardise_sparse: bool = True

    def __post_init__(self) -> None:
        if self.test_share is not None and self.test_path is not None:
            raise InputError("Set test_path or test_share, not both.")
        if self.test_share is not None and not 0 < self.test_share < 1:
            raise InputError(f"test_share is {self.test_share}, but must lie between 0 and 1.")

    def load(self, data_dir: Path) -> MultilabelData:
        paths = [Path(path).expanduser() for path in (self.path, self.test_path) if path is not None]
        if len({path.resolve() for path in paths}) < len(paths):
            raise InputError(f"path and test_path are both {self.path}. Omit test_path to hold rows out.")
        tables = read_tables(paths, self.labels, self.format, self.decimal, self.nominal, self.ignore)
        share = self.test_share or TEST_SHARE
        return prepare(
            paths[0].name, tables, self.drop_unlabelled, self.standardise, share, self.standardise_sparse
        )


def prepare(
    name: str,
    tables: Sequence[ParsedTable],
    drop_unlabelled: bool,
    standardise: bool,
    test_share: float = TEST_SHARE,
    standardise_sparse: bool = True,
) -> MultilabelData:
    """Split one table or take two, drop unlabelled rows, then impute and scale as the training rows say."""
    parts = [(table.feature_array(tables[0]), table.label_array()) for table in tables]
    if len(parts) == 1:
        x, y = parts[0]
        held_out = _held_out(len(x), test_share)
        parts = [(x[~held_out], y[~held_out]), (x[held_out], y[held_out])]
    kept = [(y.sum(axis=1) > 0) | (not drop_unlabelled) for _, y in parts]
    for role, rows in zip(("training", "test"), kept, strict=True):
        if not rows.any():
            cause = "none of them has a label" if len(rows) else f"test_share is {test_share}"
            raise InputError(f"{name} leaves no {role} rows: {cause}.")
    (x_train, y_train), (x_test, y_test) = (
        (x[rows], y[rows]) for (x, y), rows in zip(parts, kept, strict=True)
    )
    preprocessing = _preprocessing(tables[0], x_train, standardise, standardise_sparse)
    arrays = [
        rescale(x_train, preprocessing),
        y_train.astype("f4"),
        rescale(x_test, preprocessing),
        y_test.astype("f4"),
    ]
    if not all(np.isfinite(array).all() for array in arrays):
        raise InputError(f"{name} has features too large for float32. Rescale them.")
    names, dropped = tables[0].label_names, (int((~kept[0]).sum()), int((~kept[1]).sum()))
    return MultilabelData(
        name, arrays[0], arrays[1], arrays[2], arrays[3], names, *dropped, digest(*arrays), preprocessing
    )


def _held_out(size: int, share: float, purpose: str = "test rows") -> NDArray[np.bool_]:
    return _ranks(size, 0, purpose) < round(size * share)


def _ranks(size: int, seed: int, purpose: str) -> NDArray[np.int64]:
    # RandomState's streams are frozen, so no NumPy release moves a split.
    return np.random.RandomState(stream_seed(seed, purpose) % 2**32).permutation(size)


def _preprocessing(
    table: ParsedTable, train: NDArray[np.float64], standardise: bool, standardise_sparse: bool
) -> Preprocessing:
    from sklearn.preprocessing import StandardScaler  # slow to import

    # A feature that no training row has carries no information.
    unseen = np.isnan(train).all(axis=0)
    train[:, unseen] = 0
    with np.errstate(all="ignore"):
        scaler = StandardScaler().fit(train)
        if not standardise_sparse:
            scaler.scale_ = sparse_aware_scales(train, scaler.scale_)
    shift, scale = (scaler.mean_, scaler.scale_) if standardise else (np.zeros(train.shape[1]), 1.0)
    nominal = [column for column in table.features if column in table.categories]
    return Preprocessing(
        features=[table.names[column] for column in table.features],
        categories={table.names[column]: list(table.categories[column]) for column in nominal},
        fill=scaler.mean_.tolist(),
        shift=shift.tolist(),
        scale=np.where(unseen, np.inf, scale).tolist(),
        labels=list(table.label_names),
    )


@dataclass(frozen=True)
class Mulan:
    """A Mulan set with its own split. cal500 has none, and gets a fixed 80/20 split.

    `urls` are mirrors of the publisher's data folder; None means the publisher's own.
    """

    kind: ClassVar[str] = "multilabel data"
    provenance: ClassVar[tuple[str, ...]] = ("urls",)

    name: str
    drop_unlabelled: bool = True
    standardise: bool = True
    urls: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.name not in SHAPES:
            raise InputError(f"There is no Mulan set {self.name!r}. Choose one of: {', '.join(SHAPES)}.")
        if self.name == "mediamill" and self.urls:
            raise InputError("mediamill has no known checksum and is never downloaded, so urls has no use.")

    def load(self, data_dir: Path) -> MultilabelData:
        sizes, features, labels = SHAPES[self.name]
        endings = ("-train.arff", "-test.arff", ".xml") if len(sizes) == 2 else (".arff", ".xml")
        files = [Path(data_dir) / "multilabel" / self.name / f"{self.name}{ending}" for ending in endings]
        self._fetch(files)
        tables = read_tables(files[:-1], files[-1])
        for table, size in zip(tables, sizes, strict=True):
            # Other data must never be scored under a benchmark's name.
            found = len(table.values), len(table.features), len(table.labels)
            if found != (size, features, labels):
                raise InputError(
                    f"{table.path} is not Mulan's file: its rows, features and labels number {found}, not "
                    f"{size, features, labels}. Replace it, or read it with data=file."
                )
        return prepare(self.name, tables, self.drop_unlabelled, self.standardise)

    def _fetch(self, files: list[Path]) -> None:
        missing = [file for file in files if not file.exists()]
        wanted = f"{', '.join(file.name for file in missing)} in {files[0].parent}"
        if missing and self.name == "mediamill":
            raise MissingDataError(
                "The full mediamill set cannot be downloaded automatically. Unpack mediamill.rar from "
                f"https://mulan.sourceforge.net/datasets-mlc.html and put {wanted}. "
                "data=mediamill_subset is a 2,000-row sample, whose scores are not comparable."
            )
        publisher = SUBSET if self.name == "mediamill_subset" else MULAN
        for file in missing:
            remote = SUBSET_FILES.get(file.name, f"{self.name}/{file.name}")
            urls = [
                f"{url.rstrip('/')}/{remote}" for url in ([publisher] if self.urls is None else self.urls)
            ]
            try:
                download(file, urls, f"sha256:{SHA256_PREFIXES[file.name]}")
            except MissingDataError as error:
                raise MissingDataError(f"{self.name} needs {wanted}. {error}") from None
