"""What every format is parsed into, and how that becomes features and labels."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from numbers import Integral
from os import PathLike
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from ebmlab.errors import InputError
from ebmlab.files.limits import check_shape
from ebmlab.files.text import read_lines

TRUTH = {"1": 1, "1.0": 1, "+1": 1, "true": 1, "yes": 1, "0": 0, "0.0": 0, "-1": -1, "false": 0, "no": 0}
UNNAMED = re.compile(r"(column |feature )\d+|\w+\[:, \d+\]")  # what we call a column that has no name
HOW_TO_NAME_LABELS = "Set labels to the number of last columns, a list of names, or a Mulan XML file."

Labels = int | str | PathLike[str] | Sequence[str | int] | None


def tidy(name: str) -> str:
    """A name as people compare it: accents composed, and no space around it."""
    return unicodedata.normalize("NFC", name).strip()


def unescaped(name: str) -> str:
    return re.sub(r"""\\(['"%])""", r"\1", name)


def label_count(labels: Labels) -> int | None:
    """`labels` if it is a count, else None."""
    if isinstance(labels, Integral) and not isinstance(labels, bool) and int(labels) > 0:
        return int(labels)
    if labels is None or isinstance(labels, PathLike) or (isinstance(labels, Sized) and len(labels)):
        return None
    raise InputError(f"labels cannot be {labels!r}. {HOW_TO_NAME_LABELS}")


def label_columns(path: Path, names: Sequence[str], labels: Labels) -> list[int]:
    """A list of names keeps its own order; an XML file's labels keep the order of the columns."""
    if labels is None:
        raise InputError(f"{path} does not say which columns are labels. {HOW_TO_NAME_LABELS}")
    if count := label_count(labels):
        if count >= len(names):
            raise InputError(f"{path} has {len(names)} columns: too few for {count} labels and a feature.")
        return list(range(len(names) - count, len(names)))
    columns = named_columns(path, names, label_names(labels), "labels")
    return sorted(columns) if _is_xml(labels) else columns


def label_names(labels: Labels) -> list[str]:
    if _is_xml(labels):
        return _read_xml(Path(str(labels)).expanduser())
    return as_names(labels)


def as_names(names: object) -> list[str]:
    several = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    return [tidy(str(name)) for name in several]


def named_columns(path: Path, names: Sequence[str], wanted: Sequence[str], option: str) -> list[int]:
    columns, occurrences = {name: column for column, name in enumerate(names)}, Counter(names)
    wanted = [name if name in columns else unescaped(name) for name in as_names(wanted)]
    for name, times in Counter(wanted).items():
        if name not in columns:
            listed = ", ".join(map(repr, names if len(names) < 9 else [*names[:3], "…", *names[-5:]]))
            raise InputError(f"{path} has no column {name!r}, which {option} names. It has {listed}.")
        if occurrences[name] > 1:
            raise InputError(f"{path} has {occurrences[name]} columns called {name!r}.")
        if times > 1:
            raise InputError(f"{option} names {name!r} more than once.")
    return [columns[name] for name in wanted]


def _is_xml(labels: Labels) -> bool:
    return isinstance(labels, PathLike) or (isinstance(labels, str) and labels.lower().endswith(".xml"))


def _read_xml(path: Path) -> list[str]:
    try:
        root = ElementTree.fromstring("\n".join(read_lines(path)).lstrip())
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not well-formed XML: {error}.") from None
    names = [tidy(label.get("name", "")) for label in root.iterfind(".//{*}label")]
    if not names or not all(names):
        raise InputError(f'{path} must list each label as <label name="..."/>.')
    return names


@dataclass(frozen=True)
class ParsedTable:
    """A file's cells. A missing one is NaN, and a nominal one is an index into its column's categories."""

    path: Path
    values: NDArray[np.float64]
    names: Sequence[str]
    labels: Sequence[int]
    ignored: Sequence[int] = ()
    categories: Mapping[int, Sequence[str]] = field(default_factory=dict)
    lines: Sequence[int] = ()

    def __post_init__(self) -> None:
        if not len(self.values):
            raise InputError(f"{self.path} has no data rows.")
        if not self.features:
            raise InputError(f"{self.path} has no feature columns beside its {len(self.labels)} labels.")
        if both := set(self.labels) & set(self.ignored):
            raise InputError(f"{self.path}: {self.names[min(both)]!r} is a label, and so cannot be ignored.")

    @property
    def features(self) -> list[int]:
        return sorted(set(range(len(self.names))).difference(self.labels, self.ignored))

    @property
    def label_names(self) -> tuple[str, ...]:
        return tuple(self.names[column] for column in self.labels)

    def label_array(self) -> NDArray[np.int64]:
        if not self.labels:
            raise InputError(f"{self.path} has no labels.")
        y = self.values[:, self.labels]
        for position, column in enumerate(self.labels):
            if column in self.categories:
                truth = [TRUTH.get(word.lower(), np.nan) for word in self.categories[column]]
                y[:, position] = _look_up(y[:, position], truth)
        # Beside zeros, -1 usually means "unknown", so it is off only where there are none.
        wrong = (y != 1) & (y != (0 if (y == 0).any() else -1))
        if wrong.any():
            row, position = np.argwhere(wrong)[0]
            raise self._refusal(row, self.labels[position], "but a label must be 0 or 1")
        return (y == 1).astype(np.int64)

    def feature_array(self, reference: "ParsedTable | None" = None) -> NDArray[np.float64]:
        """The features, with nominal ones as indicator columns in the order that `reference` has them."""
        reference = reference or self
        self._check_columns_match(reference)
        indicated = {column: _indicated(words) for column, words in reference.categories.items()}
        width = sum(len(indicated.get(column, [column])) for column in reference.features)
        check_shape(self.path, len(self.values), width + len(self.labels))
        x = np.empty((len(self.values), width))
        start = 0
        for column, source in zip(self.features, reference.features, strict=True):
            block = self.values[:, [column]]
            if source in indicated:
                codes = self._recode(column, reference, source)[:, None]
                block = np.where(np.isnan(codes), np.nan, codes == indicated[source])
            elif np.isinf(block).any():
                raise self._refusal(np.isinf(block).argmax(), column, "but a feature must be finite")
            x[:, start : start + block.shape[1]] = block
            start += block.shape[1]
        return x

    def _check_columns_match(self, other: "ParsedTable") -> None:
        pair = f"{other.path} and {self.path} must have the same columns"
        for role, ours, theirs in (
            ("label", self.labels, other.labels),
            ("feature", self.features, other.features),
        ):
            if len(ours) != len(theirs):
                raise InputError(f"{pair}, but have {len(theirs)} and {len(ours)} {role}s.")
            for column, source in zip(ours, theirs, strict=True):
                name = other.names[source]
                if self.names[column] != name:
                    raise InputError(f"{pair}, but {role} {name!r} faces {self.names[column]!r}.")
                kinds_differ = (column in self.categories) != (source in other.categories)
                if role == "feature" and kinds_differ and not np.isnan(self.values[:, column]).all():
                    raise InputError(f"{pair}, but {name!r} is nominal in one and numeric in the other.")

    def _recode(self, column: int, reference: "ParsedTable", source: int) -> NDArray[np.float64]:
        known = {word: code for code, word in enumerate(reference.categories[source])}
        codes = _look_up(
            self.values[:, column], [known.get(word, -1) for word in self.categories.get(column, ())]
        )
        if (codes < 0).any():
            raise self._refusal(
                (codes < 0).argmax(), column, f"a category that {reference.path} does not have"
            )
        return codes

    def _refusal(self, row: int | np.integer, column: int, reason: str) -> InputError:
        value = self.values[row, column]
        if np.isnan(value):
            shown = "missing"
        else:
            shown = repr(self.categories[column][int(value)]) if column in self.categories else f"{value:g}"
        place = f"line {self.lines[int(row)]}" if self.lines else f"row {row + 1}"
        return InputError(f"{self.path}, {place}: {self.names[column]!r} is {shown}, {reason}.")


def _look_up(codes: NDArray[np.float64], meanings: Sequence[float]) -> NDArray[np.float64]:
    return np.array([*meanings, np.nan])[np.nan_to_num(codes, nan=-1).astype(int)]


def _indicated(words: Sequence[str]) -> list[int]:
    """The categories that get a column. Of two, one is enough: the true one, or else the second."""
    if len(words) != 2:
        return list(range(len(words)))
    return [0 if TRUTH.get(words[0].lower()) == 1 else 1]
