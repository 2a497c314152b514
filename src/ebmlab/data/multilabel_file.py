"""Read a user's multilabel file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ebmlab.data.multilabel import MultilabelData
from ebmlab.data.multilabel_tables import TEST_SHARE, prepare
from ebmlab.data.splits import SplitBy, check_split_by
from ebmlab.errors import InputError
from ebmlab.files.tables.formats import read_tables


@dataclass(frozen=True)
class MultilabelFile:
    r"""Load your own multilabel data from an ARFF, CSV, LIBSVM or npz file.

    Nominal features become indicator columns, and missing values become the training rows' mean.

    Args:
        path: The file.
        labels: A Mulan XML file, the labels' names, or how many of the last columns are labels.
            LIBSVM, npz and MEKA files do not need it, nor does an ARFF file with its XML file beside it.
        test_path: A test file with the same columns. Without one, rows of `path` are held out.
        test_share: The share of rows to hold out when there is no `test_path`. The default is 0.2.
        drop_unlabelled: Whether to leave out the rows that have no label.
        standardise: Whether to scale each feature by the training rows' mean and standard deviation.
        format: "arff", "csv", "libsvm" or "npz", where the file's name does not say.
        decimal: "." or ",", for a CSV file whose numbers do not show which it uses.
        nominal: CSV columns that hold categories, although they look like numbers.
        ignore: ARFF or CSV columns to leave out, such as identifiers.
        standardise_sparse: If false, a column that is 0/1 or mostly zero is divided by the size of its
            nonzero values, and not by its standard deviation.
        split_by: With "content", a hash of each row's features decides whether it is held out, so it stays
            on its side as the data changes, and the shares are approximate. With "position", the shares are
            exact, but any change to the data can move any row.

    Example:
        >>> _ = Path("train.csv").write_text("size,colour,cheap\n1,red,1\n5,blue,0\n3,green,1\n")
        >>> _ = Path("test.csv").write_text("size,colour,cheap\n2,red,1\n")
        >>> data = MultilabelFile("train.csv", labels=["cheap"], test_path="test.csv").load(".")
        >>> data.x_train.shape, data.y_test.shape
        ((3, 4), (1, 1))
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
    split_by: SplitBy = "content"

    def __post_init__(self) -> None:
        check_split_by(self.split_by)
        if self.test_share is not None and self.test_path is not None:
            raise InputError("Set test_path or test_share, not both.")
        if self.test_share is not None and not 0 < self.test_share < 1:
            raise InputError(f"test_share is {self.test_share}, but must lie between 0 and 1.")

    def load(self, data_dir: Path) -> MultilabelData:
        """Read, split and scale the data.

        Args:
            data_dir: Unused, because `path` says where the file is.

        Returns:
            Features `x_train` and `x_test`, shaped `(rows, features)`, and labels `y_train` and `y_test`,
            shaped `(rows, labels)`. All are float32 arrays.

        Raises:
            InputError: A file is missing, broken, ambiguous or too large.
        """
        paths = [Path(path).expanduser() for path in (self.path, self.test_path) if path is not None]
        if len(paths) == 2 and paths[0].resolve() == paths[1].resolve():
            raise InputError(f"path and test_path are both {self.path}. Omit test_path to hold rows out.")
        return prepare(
            paths[0].name,
            read_tables(paths, self.labels, self.format, self.decimal, self.nominal, self.ignore),
            drop_unlabelled=self.drop_unlabelled,
            standardise=self.standardise,
            standardise_sparse=self.standardise_sparse,
            test_share=self.test_share or TEST_SHARE,
            split_by=self.split_by,
        )
