"""What every format is parsed into, and how that becomes feature and label arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ebmlab.data.formats.limits import check_shape
from ebmlab.errors import InputError

TRUTH = {"1": 1, "1.0": 1, "+1": 1, "true": 1, "yes": 1, "0": 0, "0.0": 0, "-1": -1, "false": 0, "no": 0}


@dataclass(frozen=True)
class Table:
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
        if not self.labels:
            raise InputError(f"{self.path} has no labels.")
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

    def feature_array(self, coding: "Table | None" = None) -> NDArray[np.float64]:
        """The features, with nominal ones as indicator columns in the order that `coding` has them."""
        coding = coding or self
        self._check_columns_match(coding)
        indicated = {column: _indicated(words) for column, words in coding.categories.items()}
        width = sum(len(indicated.get(column, [column])) for column in coding.features)
        check_shape(self.path, len(self.values), width + len(self.labels))
        x = np.empty((len(self.values), width))
        start = 0
        for column, source in zip(self.features, coding.features, strict=True):
            block = self.values[:, [column]]
            if source in indicated:
                codes = self._recode(column, coding, source)[:, None]
                block = np.where(np.isnan(codes), np.nan, codes == indicated[source])
            elif np.isinf(block).any():
                raise self._refusal(np.isinf(block).argmax(), column, "but a feature must be finite")
            x[:, start : start + block.shape[1]] = block
            start += block.shape[1]
        return x

    def _check_columns_match(self, other: "Table") -> None:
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

    def _recode(self, column: int, coding: "Table", source: int) -> NDArray[np.float64]:
        known = {word: code for code, word in enumerate(coding.categories[source])}
        codes = _look_up(
            self.values[:, column], [known.get(word, -1) for word in self.categories.get(column, ())]
        )
        if (codes < 0).any():
            raise self._refusal((codes < 0).argmax(), column, f"a category that {coding.path} does not have")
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
