"""What a reader must know about a study's tables."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from ebmlab.manifests import Claim
from ebmlab.reports.contrasts import Contrast
from ebmlab.reports.results import Results
from ebmlab.reports.verdicts import Verdict

MOST_OF_A_KIND = 12  # each run can bring a note of its own


def notes(
    results: Results, judged: Sequence[tuple[Claim, Verdict]], compared: Sequence[Contrast]
) -> list[str]:
    manifest, study, runs = results.manifest, results.study, results.runs
    source = f" Published figures: {study.published.source}." if study.published.values else ""
    lines = [f"Cells are mean ± SEM over n seeds.{source}"]
    if study.floor and any(results.below_floor(*cell) for cell in results.cells):
        lines.append(f"† does not beat the row “{study.floor}”.")
    if judged:
        tested = sum(verdict.effect is not None for _, verdict in judged)
        lines.append(
            f"Claims tested: {tested} of {len(judged)}, all fixed in advance. An effect is the "
            "difference paired by seed; positive is better. Each interval is 95% on its own."
        )
    lines += _on_contrasts(results, compared)
    lines += study.notes
    lines += _few(note for run in runs if run.evaluation for note in run.evaluation.notes)
    needs = (need for run in runs if run.record for need in run.record.needs.items())
    lines += _few(f"The {name} run: {folder}." for name, folder in needs)
    lines += [f"{cell.column}: {cell.missing}" for cell in manifest.cells if cell.missing]
    lines += _few(f"{run.reference.folder} is excluded: {run.excluded}." for run in runs if run.excluded)
    lines += _few(
        f"{run.reference.folder} {run.status}: {run.record.message}"
        for run in runs
        if run.record and run.status in ("diverged", "failed")
    )
    if manifest.changes:
        lines.append(f"Changed from budget=paper (its value in brackets): {', '.join(manifest.changes)}.")
    return list(dict.fromkeys([*lines, *_provenance(results)]))


def _on_contrasts(results: Results, compared: Sequence[Contrast]) -> list[str]:
    if not (tested := [contrast for contrast in compared if contrast.effect]):
        return []
    together = f"The {len(tested):,} intervals hold together at 95%" if tested[1:] else "The interval is 95%"
    text = (
        "Contrasts were not fixed in advance, so they get no verdict. Each is the difference from the "
        f"baseline over n pairs of seeds; positive is better. {together}."
    )
    if any(not results.direction(contrast.column) for contrast in tested):
        text += " A column marked (difference) has no known better direction: positive is larger."
    if any(contrast.diverged for contrast in tested):
        text += " Where seeds diverged, the interval is about the others alone."
    return [text]


def _provenance(results: Results) -> list[str]:
    records = list({run.reference.folder: run.record for run in results.runs if run.record}.values())
    if not records:
        return []
    facts = [record.provenance for record in records]
    commits = (f"{p.commit[:10]}{' with changes' * bool(p.dirty)}" if p.commit else "unknown" for p in facts)
    return [
        f"Data: {_distinct(record.data['name'] for record in records)}. "
        f"Seeds: {_ranges(run.reference.seed for run in results.runs)}. "
        f"Commit: {_distinct(commits)}. Hardware: {_distinct(p.hardware for p in facts)}. "
        f"Backend: {_distinct(p.backend for p in facts)}. "
        f"{len(records):,} run{'s' * (len(records) > 1)} took "
        f"{sum(p.wall_seconds for p in facts) / 60:.1f} minutes in all."
    ]


def _few(lines: Iterable[str]) -> list[str]:
    distinct = list(dict.fromkeys(lines))
    left = len(distinct) - MOST_OF_A_KIND
    return distinct[:MOST_OF_A_KIND] + [f"The runs' records have {left:,} more such notes."] * (left > 0)


def _distinct(values: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(values))


def _ranges(numbers: Iterable[int]) -> str:
    """Such as `0, 1, 2`, or `0 to 9, 12`."""
    stretches = (
        [n for _, n in pairs] for _, pairs in groupby(enumerate(sorted(set(numbers))), lambda p: p[1] - p[0])
    )
    return ", ".join(
        f"{run[0]} to {run[-1]}" if len(run) > 4 else ", ".join(map(str, run)) for run in stretches
    )
