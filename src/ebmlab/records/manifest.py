"""A study as it was run: all that a report needs beside the run folders."""

import hashlib
from pathlib import Path

from pydantic import BaseModel

from ebmlab.records.record import Metric
from ebmlab.records.stored import Stored
from ebmlab.records.study import Study


class RunReference(BaseModel):
    seed: int
    folder: str  # relative to the runs folder, so that it can be moved
    evaluation: str


class Cell(BaseModel):
    row: str
    column: str
    runs: list[RunReference]
    missing: str = ""  # why there are no runs


class Manifest(Stored):
    name: str
    budget: str
    command: str
    created: str
    study: Study
    metrics: dict[str, Metric]
    cells: list[Cell]
    stand_ins: list[str] = []  # "X in place of Y", for each data set that was replaced
    changes: list[str] = []  # the settings that differ from budget=paper
    pilots: list[RunReference] = []  # runs that chose its settings, and are in no cell

    def path(self, runs_dir: Path) -> Path:
        return runs_dir / "studies" / f"{self.name}-{self.budget}.json"

    def write(self, path: Path) -> None:
        """Also keep it under a name of its own, which another machine's manifest cannot overwrite."""
        content = self.model_dump_json(exclude={"command", "created"}).encode()
        super().write(
            path.parent / "versions" / f"{path.stem}-{hashlib.sha256(content).hexdigest()[:12]}.json"
        )
        super().write(path)


def latest_manifests(runs_dir: Path) -> list[Manifest]:
    """Each study's most recent manifest."""
    manifests = sorted(map(Manifest.read, runs_dir.glob("studies/*.json")), key=lambda m: m.created)
    return list({manifest.name: manifest for manifest in manifests}.values())
