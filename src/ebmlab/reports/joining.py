"""One manifest for each study and budget, from those of several machines."""

from collections import defaultdict
from typing import Any

from ebmlab.manifests import Cell, Manifest
from ebmlab.reports.archive import Archive

APART = (
    "Another version of this study differs in settings, data or code. Where it does, its runs are not "
    "counted here: `ebmlab report` tabulates them apart."
)


def joined_manifests(archive: Archive) -> list[Manifest]:
    """Oldest first. Where two versions of a study disagree, the newer stands."""
    versions: dict[tuple[str, str], list[Manifest]] = defaultdict(list)
    for manifest in sorted(archive.manifests, key=lambda m: (m.created, m.command), reverse=True):
        versions[manifest.name, manifest.budget].append(manifest)
    joined = []
    for manifest, *older in reversed(versions.values()):
        for other in older:
            manifest = _joined(manifest, other, archive)
        joined.append(manifest)
    return joined


def _joined(newer: Manifest, older: Manifest, archive: Archive) -> Manifest:
    columns = _agreeing_columns(newer, older)
    cells = {(cell.row, cell.column): cell for cell in newer.cells}
    counted = {(run.folder, run.evaluation) for cell in newer.cells for run in cell.runs}
    gained, apart = set(), False
    for theirs in older.cells:
        # A seed that was asked for once and never started is no reason to change the table.
        runs = [run for run in theirs.runs if archive.find(run).record]
        if theirs.column not in columns:
            apart = apart or any((run.folder, run.evaluation) not in counted for run in runs)
            continue
        ours = cells[theirs.row, theirs.column].runs
        seeds = {run.seed for run in ours}
        if more := [run for run in runs if run.seed not in seeds]:
            everything = sorted(ours + more, key=lambda run: run.seed)
            cells[theirs.row, theirs.column] = Cell(row=theirs.row, column=theirs.column, runs=everything)
            gained.add(theirs.column)

    study = newer.study.model_copy(deep=True)
    study.notes += [APART] * (apart and APART not in study.notes)
    if not gained:
        return newer.model_copy(update={"study": study})
    for name in gained:  # a column with no data does not know its default metric
        study.column(name).metric = study.column(name).metric or older.study.column(name).metric
    changes = list(dict.fromkeys(_setting_changes(newer) + _setting_changes(older)))
    if (seeds_run := max(len(cell.runs) for cell in cells.values())) != study.seeds.get("paper", seeds_run):
        changes.append(f"seeds={seeds_run} ({study.seeds['paper']})")
    gained_data = {
        record.data["name"]
        for cell in cells.values()
        for run in cell.runs[:1]
        if cell.column in gained and (record := archive.find(run).record)
    }
    stand_ins = [text for text in older.stand_ins if text.startswith(tuple(gained_data))]
    return newer.model_copy(
        update={
            "study": study,
            "cells": list(cells.values()),
            "metrics": older.metrics | newer.metrics,
            "changes": changes,
            "stand_ins": sorted({*newer.stand_ins, *stand_ins}),
            "command": "\n".join(dict.fromkeys([*newer.command.split("\n"), older.command])),
        }
    )


def _agreeing_columns(newer: Manifest, older: Manifest) -> set[str]:
    """The columns in which every seed that both have is the same run, scored alike."""
    if _design(newer) != _design(older):
        return set()
    ours = {(cell.row, cell.column, run.seed): run for cell in newer.cells for run in cell.runs}
    shared: set[str] = set()
    conflicts: set[str] = set()
    for cell in older.cells:
        for run in cell.runs:
            if same_place := ours.get((cell.row, cell.column, run.seed)):
                (shared if same_place == run else conflicts).add(cell.column)
    # An override on one machine's command line shows in the runs that they share, or else in the changes.
    alike = shared - conflicts if shared or conflicts else _setting_changes(newer) == _setting_changes(older)
    return {column.name for column in newer.study.columns} - conflicts if alike else set()


def _design(manifest: Manifest) -> Any:
    study = manifest.study
    return study.base, study.rows, [(c.name, c.overrides, c.gradient_ratio) for c in study.columns]


def _setting_changes(manifest: Manifest) -> list[str]:
    return [change for change in manifest.changes if not change.startswith("seeds=")]
