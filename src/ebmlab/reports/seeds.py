"""Describe one seed of one cell of a table: its status, its value and its stored arrays."""

import math
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ebmlab.errors import InputError
from ebmlab.store.archive import ScoredRun
from ebmlab.store.manifests import RunReference
from ebmlab.store.records import BY_FOLD, TRAINING_TIME, Evaluation, Record, RunFolder

LOST = ("diverged", "collapsed", "failed")  # A seed with one of these statuses counts against its row.
LONGEST_LISTED = 4  # `ranges` writes more consecutive numbers than this as "0 to 9".


@dataclass(slots=True)
class Seed:
    """A seed is one run as one cell sees it, under that cell's metric.

    Attributes:
        reference: The manifest's entry for the run.
        folder: The run's folder.
        record: Its record, or None if that is missing or cannot be read.
        metric: The metric of the cell's column.
        excluded: Why the run may not count in this cell, or "" if it may.
        scoring: The run with the evaluation that the manifest names, if it has that and is not excluded.
        status: "finished", "unfinished", "excluded", or one of `LOST`.
        value: The metric's value, which only a finished seed has.
        cause: Why a lost seed was lost.
    """

    reference: RunReference
    folder: RunFolder
    record: Record | None
    metric: str
    excluded: str = ""
    scoring: ScoredRun | None = None
    status: str = field(init=False)
    value: float | None = field(init=False, default=None)
    cause: str = field(init=False, default="")

    def __post_init__(self) -> None:
        if self.excluded:
            self.status = "excluded"
        elif self.record is None:
            self.status = "unfinished"
        elif self.evaluation is not None:
            self._read_score(self.record, self.evaluation)
        else:
            self.cause = self.record.message
            if self.record.status in LOST:
                self.status = self.record.status
            else:  # A run that trained well has a message only if its scoring failed.
                self.status = "failed" if self.record.message else "unfinished"

    def _read_score(self, record: Record, evaluation: Evaluation) -> None:
        value = evaluation.metrics.get(self.metric)
        if self.metric == TRAINING_TIME:
            value = record.provenance.training_core_seconds
        if evaluation.collapsed:
            self.status = "collapsed"
            self.cause = evaluation.collapsed
        elif value is None:
            self.status = "failed"
            self.cause = f"it gives no {self.metric}, only {', '.join(evaluation.metrics)}"
        elif not math.isfinite(value):
            self.status = "diverged"
            self.cause = f"its {self.metric} is {value}"
        else:
            self.status = "finished"
            self.value = value

    @property
    def evaluation(self) -> Evaluation | None:
        """Return the evaluation that gives this seed's scores, if there is one."""
        return self.scoring.evaluation if self.scoring else None

    @property
    def by_fold(self) -> list[float]:
        """Return each fold's score if the value is the mean of a cross-validation, and otherwise []."""
        if self.evaluation is None:
            return []
        scores = self.evaluation.details.get(BY_FOLD.format(self.metric))
        return scores if isinstance(scores, list) else []

    def example_scores(self) -> NDArray | None:
        """Load the metric's value on each test row, or return None if the run did not store that."""
        path = self.folder.example_scores(self.reference.evaluation, self.metric)
        try:
            return np.load(path).astype(np.float64)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, EOFError):
            raise InputError(f"{path.name} of {self.reference.folder} is damaged") from None

    def arrays(self, name: str) -> dict[str, NDArray] | None:
        """Load the arrays that the evaluation stored under `name`, or return None if there are none."""
        path = self.folder.arrays(self.reference.evaluation, name)
        if not (self.evaluation and path.exists()):
            return None
        try:
            with path.open("rb") as file, np.load(file) as stored:
                return dict(stored)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            raise InputError(f"{path.name} of {self.reference.folder} is damaged") from None


def ranges(numbers: Sequence[int]) -> str:
    """List seeds briefly, as in "0, 1, 2" or "0 to 9, 12"."""
    stretches: list[list[int]] = []
    for number in sorted(set(numbers)):
        if stretches and number == stretches[-1][-1] + 1:
            stretches[-1].append(number)
        else:
            stretches.append([number])
    return ", ".join(
        f"{stretch[0]} to {stretch[-1]}" if len(stretch) > LONGEST_LISTED else ", ".join(map(str, stretch))
        for stretch in stretches
    )
