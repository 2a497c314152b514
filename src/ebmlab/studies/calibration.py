"""Choosing β from a measured gradient ratio, for the columns that ask for one.

The ratio is proportional to β while β is too small to change training, so one pilot run gives the scale.
A pilot's scores are never read.
"""

from dataclasses import replace
from pathlib import Path

from ebmlab.errors import InputError
from ebmlab.manifests import Cell, Manifest, Study
from ebmlab.records import RunFolder
from ebmlab.studies.definition import Definition

PILOT_BETA = 1e-18


def pilot_of(definition: Definition) -> Definition | None:
    """The study's first seed at a harmless β, or None if no column needs that."""
    study = definition.study
    columns = [
        column.model_copy(update={"metric": "gradient_ratio"})
        for column in study.columns
        if column.gradient_ratio is not None
    ]
    if not columns:
        return None
    if any(override.partition("=")[0].lstrip("+") == "beta" for override in definition.overrides):
        raise InputError(f"{definition.name} chooses beta by the gradient ratio, so yours would be ignored")
    betas = {(row.name, column.name): PILOT_BETA for row in study.rows for column in columns}
    rows = _with_betas(study, betas).rows
    for row in rows:
        row.by_column = {column.name: row.by_column[column.name] for column in columns}
    seeds = dict.fromkeys(study.seeds, 1)
    pilot = Study(title=study.title, base=study.base, seeds=seeds, rows=rows, columns=columns)
    return replace(definition, study=pilot)


def calibrated(definition: Definition, pilots: Manifest, runs_dir: Path) -> Definition:
    """The study with each such cell's β written out, from the pilots' finished runs."""
    study, betas = definition.study, {}
    for cell in (cell for cell in pilots.cells if cell.runs):
        wanted = study.column(cell.column).gradient_ratio or 0.0
        # One digit, so that machines that round differently mostly choose the same runs.
        betas[cell.row, cell.column] = wanted * float(f"{PILOT_BETA / _measured(cell, runs_dir):.0e}")
    return replace(definition, study=_with_betas(study, betas))


def _measured(cell: Cell, runs_dir: Path) -> float:
    (reference,) = cell.runs
    record = RunFolder(runs_dir / reference.folder).read()
    if record is None or reference.evaluation not in record.evaluations:
        cause = f"{record.status}: {record.message}" if record else "did not start"
        raise InputError(f"β cannot be chosen for {cell.row!r}, as its pilot run {reference.folder} {cause}")
    if not (ratio := record.evaluations[reference.evaluation].metrics["gradient_ratio"]):
        raise InputError(f"β cannot be chosen for {cell.row!r}: its regulariser has no gradient")
    return ratio


def _with_betas(study: Study, betas: dict[tuple[str, str], float]) -> Study:
    study = study.model_copy(deep=True)
    rows = {row.name: row for row in study.rows}
    for (row, column), beta in betas.items():
        rows[row].by_column.setdefault(column, []).append(f"beta={beta:.3g}")
    return study
