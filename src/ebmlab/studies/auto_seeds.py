"""`seeds: auto` gives more seeds to the rows of each claim that is still undecided."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from ebmlab.reports.results import Results, Seed
from ebmlab.store.manifests import PLACEBO, Claim, Manifest
from ebmlab.studies.definition import StudyRequest


def with_more_seeds(
    request: StudyRequest, manifest: Manifest, runs_dir: Path, console: Console
) -> StudyRequest | None:
    """Return the study's next round, or None if no seed is to be added.

    The answer depends on the records alone, so an interrupted study resumes with the same rounds. If a cap
    leaves a claim undecided, the stored manifest says which cap.
    """
    study = request.study
    if study.seeds[request.budget] != "auto":
        return None
    results = Results(manifest, runs_dir)
    undecided = [claim for claim in study.claims if results.judge(claim).undecided]
    more_seeds = dict(request.more_seeds)
    hours = _core_hours(results.runs)
    cap = f"study.max_seeds={study.max_seeds}" if undecided else ""
    for claim in undecided:
        cells = _cells_of(claim, request, results)
        pairs = min(map(len, cells.values()))
        goal = min(study.max_seeds, _next_count(pairs, results.planned))
        for count in range(pairs + 1, goal + 1):
            lacking = [cell for cell in cells if more_seeds.get(cell, request.seeds) < count]
            cost = sum(_core_hours(cells[cell]) / len(cells[cell]) for cell in lacking)
            if study.max_core_hours and hours + cost > study.max_core_hours:
                cap = f"study.max_core_hours={study.max_core_hours:g}"
                break
            more_seeds |= dict.fromkeys(lacking, count)
            hours += cost
    if more_seeds != request.more_seeds:
        most = max(more_seeds.values())
        console.print(f"Undecided claims: {len(undecided)}. Their rows go on to {most} seeds.")
        return replace(request, more_seeds=more_seeds)
    manifest.capped = cap
    manifest.write(manifest.path(runs_dir))
    return None


def _cells_of(claim: Claim, request: StudyRequest, results: Results) -> dict[tuple[str, ...], list[Seed]]:
    """Return the seeds of each cell that the claim's verdict reads, under the cell's overrides."""
    study = request.study
    names = [claim.row, claim.baseline]
    if study.placebo == claim.baseline:
        names.append(PLACEBO)
    rows = {row.name: row for row in study.rows}
    column = study.column(claim.column)
    return {request.cell_overrides(rows[name], column): results.cells[name, column.name] for name in names}


def _next_count(pairs: int, planned: int | None) -> int:
    """Complete the plan, or else add half as many again, so that there are few rounds and no idle cores."""
    if planned and pairs < planned:
        return planned
    return pairs + max(2, pairs // 2)


def _core_hours(seeds: Sequence[Seed]) -> float:
    provenances = {seed.folder: seed.record.provenance for seed in seeds if seed.record}
    return sum(run.wall_seconds * run.threads for run in provenances.values()) / 3600
