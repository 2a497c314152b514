"""metrics.csv: one row for each logged step, with blanks where a value was not logged."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ebmlab.atomic import replacing


def write_curves(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    columns = list(dict.fromkeys(["stage", "step", *(name for row in rows for name in row)]))
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows(rows)


def read_rows(path: Path) -> list[dict[str, float]]:
    """Each row's logged numbers."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = csv.DictReader(file)
        return [{name: float(text) for name, text in row.items() if text and name != "stage"} for row in rows]


def read_curve(path: Path, name: str, against: str = "step") -> dict[float, float]:
    """One column against another, where both were logged. A later stage overrides an earlier one."""
    if not path.exists():
        return {}
    with path.open(encoding="utf-8", newline="") as file:
        rows = csv.DictReader(file)
        return {float(row[against]): float(row[name]) for row in rows if row.get(name) and row.get(against)}


def curve_names(path: Path) -> list[str]:
    if not path.exists():
        return []
    with path.open(encoding="utf-8", newline="", errors="replace") as file:
        return [name for name in next(csv.reader(file), []) if name not in ("stage", "step")]
