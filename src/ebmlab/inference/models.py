"""The base classes of what `ebmlab.load` gives. A model takes and gives values in the user's units."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from ebmlab.errors import InputError
from ebmlab.files.preprocessing import Preprocessing, rescale
from ebmlab.files.tables.unlabelled import Rows, read_rows
from ebmlab.runs.devices import computing
from ebmlab.store.records import Config, Record

Columns = list[tuple[str, Sequence[Any]]]  # of the table that `ebmlab predict` writes


@dataclass(frozen=True, repr=False)
class Model:
    """`module` is the trained LightningModule, in evaluation mode."""

    predict_options: ClassVar[tuple[str, ...]] = ()  # the flags of `ebmlab predict` that apply

    module: Any
    preprocessing: Preprocessing
    config: Config
    record: Record
    training_data: Callable[[], Any]  # reads the data set again, which few models need

    def __post_init__(self) -> None:
        """Finish loading. A subclass may override this."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.module.name} on {self.record.data['name']})"

    def table(self, source: Path, scores: bool, **reading: Any) -> Columns:
        raise NotImplementedError

    @contextmanager
    def computing(self) -> Iterator[None]:
        with computing(self.config, training=False), torch.no_grad():
            yield


class RowModel(Model):
    """Rows are a file, a DataFrame or an array, unscaled."""

    predict_options: ClassVar[tuple[str, ...]] = ("decimal",)

    @property
    def feature_names(self) -> list[str]:
        return self.preprocessing["features"]

    def table(self, source: Path, scores: bool, **reading: Any) -> Columns:
        rows = read_rows(source, self.preprocessing, reading.get("decimal"))
        return [*rows.others.items(), *self.columns(rows, scores)]

    def columns(self, rows: Rows, scores: bool) -> Columns:
        raise NotImplementedError

    def inputs(self, rows: Any) -> NDArray[np.float32]:
        x = rescale(read_rows(rows, self.preprocessing).x, self.preprocessing)
        if len(unsound := np.argwhere(~np.isfinite(x))):
            row, column = unsound[0] + 1
            raise InputError(f"row {row}, column {column} is missing, infinite or too large for float32")
        return x
