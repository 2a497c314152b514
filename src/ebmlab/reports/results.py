"""A study's manifest joined with its runs' records."""

import zipfile
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from ebmlab.errors import InputError
from ebmlab.manifests import Manifest, RunReference
from ebmlab.records import TRAINING_TIME, Evaluation, Record, RunFolder
from ebmlab.reports.archive import Archive
from ebmlab.reports.likeness import Scoring, pooling_obstacle


@dataclass(slots=True)
class Run:
    """One seed of one cell."""

    reference: RunReference
    folder: RunFolder
    record: Record | None
    metric: str
    excluded: str = ""  # why it may not count in this cell
    evaluation: Evaluation | None = field(init=False)
    value: float | None = field(init=False)

    def __post_init__(self) -> None:
        counts = self.record is not None and not self.excluded
        self.evaluation = self.record.evaluations.get(self.reference.evaluation) if counts else None  # type: ignore[union-attr]
        self.value = self.evaluation.metrics.get(self.metric) if self.evaluation else None
        if self.metric == TRAINING_TIME and self.evaluation and self.record:
            self.value = self.record.provenance.training_core_seconds

    @property
    def status(self) -> str:
        if self.value is not None:
            return "finished"
        if self.excluded:
            return "excluded"
        if self.record and self.record.status == "diverged":
            return "diverged"
        return "failed" if self.record and self.record.message else "unfinished"

    def example_scores(self) -> NDArray | None:
        path = self.folder.example_scores(self.reference.evaluation, self.metric)
        try:
            return np.load(path).astype(np.float64)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, EOFError):
            raise InputError(f"{path.name} of {self.reference.folder} is damaged") from None

    def arrays(self, name: str) -> dict[str, NDArray] | None:
        path = self.folder.arrays(self.reference.evaluation, name)
        if not (self.evaluation and path.exists()):
            return None
        try:
            with path.open("rb") as file, np.load(file) as stored:
                return dict(stored)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            raise InputError(f"{path.name} of {self.reference.folder} is damaged") from None


class Results:
    def __init__(self, manifest: Manifest, runs: Path | Archive) -> None:
        archive = runs if isinstance(runs, Archive) else Archive(runs)
        self.manifest, self.study = manifest, manifest.study
        self.columns = {column.name: column for column in self.study.columns}
        self.cells: dict[tuple[str, str], list[Run]] = {}
        references: list[RunReference] | None = None
        for cell in manifest.cells:
            if cell.runs != references:  # a row's columns often share their runs
                references, pooled = cell.runs, _pooled(cell.runs, archive)
            metric = self.columns[cell.column].metric
            self.cells[cell.row, cell.column] = [
                Run(reference, folder, record, metric, excluded)
                for reference, folder, record, excluded in pooled
            ]

    @cached_property
    def runs(self) -> list[Run]:
        """Each scoring of each run, once."""
        everything = (run for runs in self.cells.values() for run in runs)
        return list(
            {(r.reference.folder, r.reference.evaluation, r.excluded): r for r in everything}.values()
        )

    def values(self, row: str, column: str) -> list[float]:
        return [run.value for run in self.cells[row, column] if run.value is not None]

    def direction(self, column: str) -> int:
        """1 if higher is better in the column, -1 if lower is, and 0 for a diagnostic."""
        metric = self.manifest.metrics.get(self.columns[column].metric)
        return {"higher": 1, "lower": -1, None: 0}[metric.better if metric else None]

    def below_floor(self, row: str, column: str) -> bool:
        floor = self.study.floor
        if floor is None or floor == row or not (direction := self.direction(column)):
            return False
        ours, trivial = self.values(row, column), self.values(floor, column)
        return bool(ours and trivial) and direction * (fmean(ours) - fmean(trivial)) <= 1e-9

    @property
    def title(self) -> str:
        stand_ins = "".join(f", on {stand_in}" for stand_in in self.manifest.stand_ins)
        return f"{self.study.title} (budget={self.manifest.budget}{stand_ins})"


def _pooled(
    references: list[RunReference], archive: Archive
) -> list[tuple[RunReference, RunFolder, Record | None, str]]:
    """A cell's runs, each with the reason, if any, why it cannot be pooled with the first that is scored."""
    pooled, first, seeds = [], None, set()
    for reference in references:
        copy = archive.find(reference)
        excluded = "its record cannot be read" if copy.unreadable else ""
        if copy.record and reference.evaluation in copy.record.evaluations:
            scoring = Scoring(reference, copy.record)
            first = first or scoring
            if reference.seed in seeds:
                excluded = f"the cell already has seed {reference.seed}"
            elif obstacle := pooling_obstacle(first, scoring):
                excluded = f"it differs in {obstacle} from seed {first.reference.seed} of its cell"
            else:
                seeds.add(reference.seed)
        pooled.append((reference, copy.folder, copy.record, excluded))
    return pooled
