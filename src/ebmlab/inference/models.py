"""Define the base classes of what `ebmlab.load` returns. A model works in the user's own units."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ebmlab.errors import InputError
from ebmlab.files.preprocessing import Preprocessing, rescale
from ebmlab.files.tables.unlabelled import Rows, read_rows
from ebmlab.runs.devices import computing
from ebmlab.store.records import Config, Record

Columns = list[tuple[str, Sequence[Any]]]  # the heading and the values of each column of a table
BATCH_SIZE = 256


@dataclass(frozen=True, repr=False)
class Model:
    """Wrap a trained experiment for use on new inputs. A `Scoring` names its subclass in `model_class`.

    A subclass adds whatever methods suit it, and `tables` for `ebmlab predict`.

    Attributes:
        predict_options: The flags of `ebmlab predict` that apply, among `scores`, `decimal`, `frames` and
            `pixel_range`. The command refuses the others.
        module: The trained LightningModule, in evaluation mode.
        preprocessing: The names and scales of the training data.
        config: The run's config.
        record: The run's record.
        training_data: A function that reads the training data again, which few models need.
    """

    predict_options: ClassVar[tuple[str, ...]] = ()

    module: Any
    preprocessing: Preprocessing
    config: Config
    record: Record
    training_data: Callable[[], Any]

    def __post_init__(self) -> None:
        """Finish loading. A subclass may override this."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.module.name} on {self.record.data['name']})"

    def tables(self, source: Path, scores: bool, **reading: Any) -> Iterator[Columns]:
        """Yield what `ebmlab predict` writes, in consecutive parts that all have the same headings.

        Args:
            source: The user's file or folder. The parts together have one row for each of its inputs.
            scores: Whether `--scores` was given.
            reading: The other `predict_options` that were given.
        """
        raise InputError(f"{type(self).__name__} has no `tables` method, which ebmlab predict needs")

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Turn off gradients, and apply the run's numerical settings."""
        with computing(self.config, training=False), torch.no_grad():
            yield

    def in_batches(self, function: Callable[[Tensor], Tensor], inputs: Any) -> NDArray[np.float32]:
        """Apply a function to an array or a tensor, in batches on the model's device."""
        batches = torch.as_tensor(inputs).split(BATCH_SIZE)
        with self.computing():
            outputs = [function(batch.to(self.module.device)).float().cpu() for batch in batches]
        return torch.cat(outputs).numpy()


class RowModel(Model):
    """Take unscaled rows of a table, as a file, a DataFrame or an array.

    A subclass needs only `predict`. Its data's `preprocessing` must have `features`, `shift` and `scale`.
    """

    predict_options: ClassVar[tuple[str, ...]] = ("decimal",)

    @property
    def feature_names(self) -> list[str]:
        """Return the names of the columns that the model reads."""
        return self.preprocessing["features"]

    def inputs(self, rows: Any) -> NDArray[np.float32]:
        """Read rows, and scale them as the training data was. The result is shaped `(rows, features)`."""
        x = rescale(read_rows(rows, self.preprocessing).x, self.preprocessing)
        not_finite = np.argwhere(~np.isfinite(x))
        if len(not_finite):
            row, column = not_finite[0] + 1
            raise InputError(f"row {row}, column {column} is missing, infinite or too large for float32")
        return x

    def columns(self, rows: Rows, scores: bool) -> Columns:
        """Return the output columns for these rows. By default they hold the result of `predict`."""
        predicted = np.asarray(self.predict(rows.x))  # type: ignore[attr-defined]
        if predicted.ndim == 1:
            return [("prediction", list(predicted))]
        return [(f"prediction {i}", values) for i, values in enumerate(predicted.T)]

    def tables(self, source: Path, scores: bool, **reading: Any) -> Iterator[Columns]:
        """Yield the file's other columns, such as identifiers, followed by `columns`."""
        rows = read_rows(source, self.preprocessing, reading.get("decimal"))
        yield [*rows.others.items(), *self.columns(rows, scores)]
