"""Download and read the Mulan benchmark sets."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ebmlab.data.multilabel import MultilabelData
from ebmlab.data.multilabel_tables import prepare
from ebmlab.errors import InputError, MissingDataError
from ebmlab.files.download import download
from ebmlab.files.tables.arff import read_arff

GITHUB = "https://raw.githubusercontent.com"
MULAN = f"{GITHUB}/tsoumakas/mulan/43f6389095ad71984264db4387a8074b22bc7d4a/data/multi-label"
SUBSET = f"{GITHUB}/YoungHJung/OnlineMLRBoostingWithVFDT/83eab85bfe99a8486ea3e6470dd5a679786b08c6/data"
SUBSET_FILES = {
    "mediamill_subset-train.arff": "mediamill_reduced/mediamill-train.arff",
    "mediamill_subset-test.arff": "mediamill_reduced/mediamill-test.arff",
    "mediamill_subset.xml": "mediamill/mediamill.xml",
}
# This gives each set's number of rows in each of its files, its number of features and its number of labels.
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


@dataclass(frozen=True)
class Mulan:
    """Load one of the Mulan multilabel benchmark sets, with its published split.

    cal500 has no published split, and gets a fixed one with 20% of its rows for testing.

    Args:
        name: "yeast", "scene", "birds", "emotions", "cal500", "mediamill" or "mediamill_subset".
        drop_unlabelled: Whether to leave out the rows that have no label.
        standardise: Whether to scale each feature by the training rows' mean and standard deviation.
        urls: Mirrors of the publisher's data folder. By default, the publisher's own is used.

    Example:
        >>> data = Mulan("emotions").load("data")
        >>> data.x_train.shape, data.y_test.shape
        ((391, 72), (202, 6))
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
            raise InputError("mediamill has no known checksum and is never downloaded. Remove urls.")

    def load(self, data_dir: Path) -> MultilabelData:
        """Read the set, and download it first if it is missing.

        Args:
            data_dir: The folder that holds `multilabel/<name>/`, with the set's ARFF and XML files.

        Returns:
            Features `x_train` and `x_test`, shaped `(rows, features)`, and labels `y_train` and `y_test`,
            shaped `(rows, labels)`. All are float32 arrays.

        Raises:
            MissingDataError: A file is missing, and could not be downloaded.
            InputError: A file is damaged, or holds other data.
        """
        sizes, features, labels = SHAPES[self.name]
        folder = Path(data_dir) / "multilabel" / self.name
        endings = ("-train.arff", "-test.arff") if len(sizes) == 2 else (".arff",)
        arff_files = [folder / f"{self.name}{ending}" for ending in endings]
        xml_file = folder / f"{self.name}.xml"
        self._download_missing([*arff_files, xml_file])
        tables = [read_arff(file.expanduser(), labels=xml_file, ignore=()) for file in arff_files]
        for table, size in zip(tables, sizes, strict=True):
            # Other data must never be scored under a benchmark's name.
            found = (len(table.values), len(table.features), len(table.labels))
            if found != (size, features, labels):
                raise InputError(
                    f"{table.path} is not Mulan's file: its numbers of rows, features and labels are "
                    f"{found}, not {size, features, labels}. Replace it, or read it with data=file."
                )
        return prepare(self.name, tables, drop_unlabelled=self.drop_unlabelled, standardise=self.standardise)

    def _download_missing(self, files: list[Path]) -> None:
        missing = [file for file in files if not file.exists()]
        wanted = f"{', '.join(file.name for file in missing)} in {files[0].parent}"
        if missing and self.name == "mediamill":
            raise MissingDataError(
                "The full mediamill set cannot be downloaded automatically. Unpack mediamill.rar from "
                f"https://mulan.sourceforge.net/datasets-mlc.html and put {wanted}. "
                "data=mediamill_subset is a 2,000-row sample, whose scores are not comparable."
            )
        publisher = SUBSET if self.name == "mediamill_subset" else MULAN
        mirrors = [publisher] if self.urls is None else self.urls
        for file in missing:
            remote = SUBSET_FILES.get(file.name, f"{self.name}/{file.name}")
            urls = [f"{mirror.rstrip('/')}/{remote}" for mirror in mirrors]
            try:
                download(file, urls, f"sha256:{SHA256_PREFIXES[file.name]}")
            except MissingDataError as error:
                raise MissingDataError(f"{self.name} needs {wanted}. {error}") from None
