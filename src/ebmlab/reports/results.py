"""A study's manifest joined with its runs' records."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ebmlab.records.manifest import Manifest, RunReference
from ebmlab.records.record import Evaluation, Record, RunFolder


@dataclass(frozen=True)
class Run:
    """One seed of one cell."""

    reference: RunReference
    folder: RunFolder
    record: Record | None
    metric: str

    @property
    def evaluation(self) -> Evaluation | None:
        return self.record.evaluations.get(self.reference.evaluation) if self.record else None

    @property
    def value(self) -> float | None:
        return self.evaluation.metrics.get(self.metric) if self.evaluation else None

    @property
    def status(self) -> str:
        if self.value is not None:
            return "finished"
        if self.record and self.record.status == "diverged":
            return "diverged"
        return "failed" if self.record and self.record.message else "unfinished"

    def example_scores(self) -> NDArray | None:
        path = self.folder.example_scores(self.reference.evaluation, self.metric)
        return np.load(path).astype(np.float64) if path.exists() else None

    def arrays(self, name: str) -> dict[str, NDArray] | None:
        path = self.folder.arrays(self.reference.evaluation, name)
        if not (self.evaluation and path.exists()):
            return None
        with np.load(path) as stored:
            return dict(stored)


class Results:
    def __init__(self, manifest: Manifest, runs_dir: Path) -> None:
        self.manifest, self.study = manifest, manifest.study
        self.cells: dict[tuple[str, str], list[Run]] = {}
        read = cache(RunFolder.read)
        for cell in manifest.cells:
            metric = self.study.column(cell.column).metric
            folders = ((reference, RunFolder(runs_dir / reference.folder)) for reference in cell.runs)
            self.cells[cell.row, cell.column] = [
                Run(ref, folder, read(folder), metric) for ref, folder in folders
            ]

    @property
    def runs(self) -> list[Run]:
        return [run for runs in self.cells.values() for run in runs]

    def values(self, row: str, column: str) -> list[float]:
        return [run.value for run in self.cells[row, column] if run.value is not None]

    def direction(self, column: str) -> int:
        """1 if higher is better in the column, -1 if lower is, and 0 for a diagnostic."""
        metric = self.manifest.metrics.get(self.study.column(column).metric)
        return {"higher": 1, "lower": -1, None: 0}[metric.better if metric else None]

    @property
    def title(self) -> str:
        stand_ins = "".join(f", on {stand_in}" for stand_in in self.manifest.stand_ins)
        return f"{self.study.title} (budget={self.manifest.budget}{stand_ins})"
