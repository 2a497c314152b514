"""Hold a parsed table of any format, and turn it into arrays of features and labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ebmlab.errors import InputError
from ebmlab.files.limits import check_shape

# The ways to write a label, in lower case, and the value of each.
TRUTH = {"1": 1, "1.0": 1, "+1": 1, "true": 1, "yes": 1, "0": 0, "0.0": 0, "-1": -1, "false": 0, "no": 0}


@dataclass(frozen=True)
class ParsedTable:
    """Hold the cells of a table as numbers.

    Attributes:
        path: The file that messages name.
        values: The cells, shaped `(rows, columns)`. A missing cell is NaN, and a nominal cell is an index
            into its column's categories.
        names: The name of each column.
        labels: The columns that are labels.
        ignored: The columns that are neither labels nor features.
        categories: The categories of each nominal column.
        lines: The line number of each row, if the file is text.
        percentages: The columns whose numbers were written with a percent sign.
    """

    path: Path
    values: NDArray[np.float64]
    names: Sequence[str]
    labels: Sequence[int]
    ignored: Sequence[int] = ()
    categories: Mapping[int, Sequence[str]] = field(default_factory=dict)
    lines: Sequence[int] = ()
    percentages: Sequence[int] = ()

    def __post_init__(self) -> None:
        if not len(self.values):
            raise InputError(f"{self.path} has no data rows.")
        if not self.features:
            raise InputError(f"{self.path} has no feature columns beside its {len(self.labels)} labels.")
        if both := set(self.labels) & set(self.ignored):
            raise InputError(f"{self.path}: {self.names[min(both)]!r} is a label, and so cannot be ignored.")

    @property
    def features(self) -> list[int]:
        """Return the columns that are features, in order."""
        return sorted(set(range(len(self.names))).difference(self.labels, self.ignored))

    @property
    def label_names(self) -> tuple[str, ...]:
        return tuple(self.names[column] for column in self.labels)

    @property
    def percentage_names(self) -> list[str]:
        return [self.names[column] for column in self.percentages]

    def label_array(self) -> NDArray[np.int64]:
        """Return the labels as zeros and ones, shaped `(rows, labels)`."""
        if not self.labels:
            raise InputError(f"{self.path} has no labels.")
        y = self.values[:, self.labels]
        for position, column in enumerate(self.labels):
            if column in self.categories:
                truth = [TRUTH.get(word.lower(), np.nan) for word in self.categories[column]]
                y[:, position] = _look_up(y[:, position], truth)
        # Beside zeros, -1 usually means "unknown". So it means "off" only in a table with no zeros.
        off = 0 if (y == 0).any() else -1
        wrong = (y != 1) & (y != off)
        if wrong.any():
            row, position = np.argwhere(wrong)[0]
            raise self._cell_error(row, self.labels[position], "but a label must be 0 or 1")
        return (y == 1).astype(np.int64)

    def feature_array(self, reference: "ParsedTable | None" = None) -> NDArray[np.float64]:
        """Return the features, with each nominal one expanded into indicator columns.

        A test table takes the training table as its `reference`, whose categories then set the indicators.
        """
        reference = reference or self
        self._check_columns_match(reference)
        indicators = {column: _indicator_codes(words) for column, words in reference.categories.items()}
        width = sum(len(indicators[column]) if column in indicators else 1 for column in reference.features)
        check_shape(self.path, len(self.values), width + len(self.labels))
        x = np.empty((len(self.values), width))
        start = 0
        for column, counterpart in zip(self.features, reference.features, strict=True):
            block = self.values[:, [column]]
            if counterpart in indicators:
                codes = self._recode(column, reference, counterpart)[:, None]
                block = np.where(np.isnan(codes), np.nan, codes == indicators[counterpart])
            elif np.isinf(block).any():
                raise self._cell_error(np.isinf(block).argmax(), column, "but a feature must be finite")
            x[:, start : start + block.shape[1]] = block
            start += block.shape[1]
        return x

    def _check_columns_match(self, reference: "ParsedTable") -> None:
        rule = f"{reference.path} and {self.path} must have the same columns"
        for role, ours, theirs in (
            ("label", self.labels, reference.labels),
            ("feature", self.features, reference.features),
        ):
            if len(ours) != len(theirs):
                raise InputError(f"{rule}, but have {len(theirs)} and {len(ours)} {role}s.")
            for column, counterpart in zip(ours, theirs, strict=True):
                name = reference.names[counterpart]
                if self.names[column] != name:
                    raise InputError(f"{rule}, but {role} {name!r} is {self.names[column]!r} in the second.")
                if role == "feature" and (difference := self._difference(column, reference, counterpart)):
                    raise InputError(f"{rule}, but {name!r} {difference}.")

    def _difference(self, column: int, reference: "ParsedTable", counterpart: int) -> str | None:
        """Say how a feature is of another kind than its counterpart, if it is. An empty one fits any kind."""
        if (column in self.categories) != (counterpart in reference.categories):
            difference = "is nominal in one and numeric in the other"
        elif (column in self.percentages) != (counterpart in reference.percentages):
            difference = "has percent signs in only one"
        else:
            return None
        return None if np.isnan(self.values[:, column]).all() else difference

    def _recode(self, column: int, reference: "ParsedTable", counterpart: int) -> NDArray[np.float64]:
        """Return a nominal column as indices into the categories of its counterpart in `reference`."""
        known = {word: code for code, word in enumerate(reference.categories[counterpart])}
        their_codes = [known.get(word, -1) for word in self.categories.get(column, ())]
        codes = _look_up(self.values[:, column], their_codes)
        unknown = codes < 0
        if unknown.any():
            raise self._cell_error(
                unknown.argmax(), column, f"a category that {reference.path} does not have"
            )
        return codes

    def _cell_error(self, row: int | np.integer, column: int, reason: str) -> InputError:
        value = self.values[row, column]
        if np.isnan(value):
            shown = "missing"
        elif column in self.categories:
            shown = repr(self.categories[column][int(value)])
        else:
            shown = f"{value:g}"
        place = f"line {self.lines[int(row)]}" if self.lines else f"row {row + 1}"
        return InputError(f"{self.path}, {place}: {self.names[column]!r} is {shown}, {reason}.")


def _look_up(codes: NDArray[np.float64], meanings: Sequence[float]) -> NDArray[np.float64]:
    """Replace each code with its entry in `meanings`. NaN stays NaN."""
    return np.array([*meanings, np.nan])[np.nan_to_num(codes, nan=-1).astype(int)]


def _indicator_codes(words: Sequence[str]) -> list[int]:
    """Return the categories that get a column. Of two, one is enough: the true one, or else the second."""
    if len(words) != 2:
        return list(range(len(words)))
    return [0 if TRUTH.get(words[0].lower()) == 1 else 1]
