"""Read a user's multilabel file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ebmlab.data.multilabel import MultilabelData
from ebmlab.data.multilabel_tables import TEST_SHARE, prepare
from ebmlab.errors import InputError
from ebmlab.files.tables.formats import read_tables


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
