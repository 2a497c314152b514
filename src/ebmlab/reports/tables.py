"""A study's tables and notes as text, ready for any format."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ebmlab.reports.results import LOST, Contrast, Judgement, Results, ranges
from ebmlab.reports.statistics import Verdict, mean_and_sem
from ebmlab.store.manifests import PLACEBO, PLACEBO_OVERRIDE

MAX_OF_A_KIND = 12  # each run can bring a note of its own
BRIEF_NOTES = 3  # in the terminal


@dataclass(frozen=True)
class ReportTable:
    """A newline in a cell is a line break."""

    header: list[str]
    rows: list[list[str]]
    title: str = ""


class Content:
    """A study's report, computed once for all formats."""

    def __init__(self, results: Results) -> None:
        self.results, self.title = results, results.title
        self.verdicts, self.contrasts = list(map(results.judge, results.study.claims)), results.contrasts()
        self.results_table = _results_table(results)
        self.verdict_table = ReportTable(
            ["Claim", "Claimed", "Effect [95% interval]", "Verdict"],
            list(map(self._verdict_row, self.verdicts)),
        )
        self.contrast_table = _contrast_table(results, self.contrasts)
        self.tables = [t for t in (self.results_table, self.verdict_table, self.contrast_table) if t.rows]
        self.notes = list(dict.fromkeys(self._notes()))

    def sentence(self, judged: Judgement) -> str:
        """A claim and its verdict, for the terminal."""
        claim, verdict, unit = judged.claim, judged.verdict, "%" * judged.claim.relative
        column = self.results.columns[claim.column].heading
        parts = [f"Does {claim.row} beat {claim.baseline} in {column}?", in_words(verdict, claim.by, unit)]
        if judged.placebo is not None:
            parts.append(f"The placebo's effect is {signed(judged.placebo)}{unit}.")
        return " ".join(parts + [f"This is {self._scope(judged)}."] * bool(judged.scope))

    def _scope(self, judged: Judgement) -> str:
        about_a_paper = self.results.study.published.values or judged.claim.paper_metrics
        return f"for {' and '.join(judged.scope)}" + ", not yet about the paper" * bool(about_a_paper)

    def brief_notes(self) -> list[str]:
        """How to read the table, and then what matters most."""
        results = self.results
        lines = [" ".join(self._legend(brief=True))]
        for kind in (_losses(results), _exclusions(results), _missing(results)):
            lines += [kind[0] + f" The page has {len(kind) - 1:,} more." * bool(kind[1:])] if kind else []
        lines += [*_cap(results), *_placebo(results), *results.study.notes]
        return lines[:BRIEF_NOTES]

    def _verdict_row(self, judged: Judgement) -> list[str]:
        claim, verdict, unit = judged.claim, judged.verdict, "%" * judged.claim.relative
        measured = ""
        if verdict.seeds:
            measured = f"{with_interval(verdict.effect, verdict.low, verdict.high, unit)}, {_basis(verdict)}"
        if judged.placebo is not None:
            measured += f"; placebo {signed(judged.placebo)}{unit}"
        name = f"{claim.row} beats {claim.baseline}: {self.results.columns[claim.column].heading}"
        scope = f" ({self._scope(judged)})" * bool(judged.scope)
        return [name, f"{claim.by:+g}{unit}", measured, f"{verdict}{scope}"]

    def _legend(self, brief: bool = False) -> Iterator[str]:
        results = self.results
        yield "Cells are mean ± SEM over n seeds."
        if results.study.floor and any(results.below_floor(*cell) for cell in results.cells):
            yield f"† does not beat the row “{results.study.floor}”."
        if self.verdicts:
            yield "An effect is the difference paired by seed; positive is better."
        tested = [contrast for contrast in self.contrasts if contrast.interval]
        if not tested or (brief and tested[0].baseline[0] == tested[0].row):
            return
        hold = f"The {len(tested):,} intervals hold together at 95%" if tested[1:] else "The interval is 95%"
        what = "Differences" if brief else "Contrasts (positive is better)"
        yield f"{what} that nobody claimed get no verdict. {hold}, if no seed was added after a look."
        if not brief and any(not results.direction(contrast.column) for contrast in tested):
            yield "A column marked (difference) has no known better direction: positive is larger."

    def _notes(self) -> Iterator[str]:
        results, manifest, runs = self.results, self.results.manifest, self.results.runs
        yield " ".join(self._legend())
        if self.verdicts:
            tested = sum(judged.verdict.verdict != "not tested" for judged in self.verdicts)
            plan = f"The first plan was {results.planned} seeds. " * bool(results.planned)
            yield (
                f"Claims tested: {tested} of {len(self.verdicts)}, all fixed in advance. {plan}"
                "Each interval is 95% on its own, however often seeds were added."
            )
        if any(run.by_fold for cell in results.cells.values() for run in cell):
            yield (
                "Under cross-validation, an interval is Nadeau and Bengio's, as the folds share their rows. "
                "A cell's SEM is only that of splitting the same rows again."
            )
        if manifest.any_code:
            yield "reuse=any_code took runs that other code made: cells pool them, and effects pair them."
        yield from (*_cap(results), *_placebo(results), *_published(results), *results.study.notes)
        yield from _few(note for run in runs if run.evaluation for note in run.evaluation.notes)
        needs = (need for run in runs if run.record for need in run.record.needs.items())
        yield from _few(f"The {name} run: {folder}." for name, folder in needs)
        yield from (*_missing(results), *_few(_exclusions(results)), *_few(_losses(results)))
        if manifest.changes:
            yield f"Changed from the full protocol (its value in brackets): {', '.join(manifest.changes)}."
        yield from _provenance(results)


def with_error(mean: float, sem: float | None = None) -> str:
    """Four significant digits, and the error to the same decimal place."""
    size = max(abs(mean), sem or 0)
    if size and not 1e-3 <= size < 1e6:
        return f"{mean:.1e}" + ("" if sem is None else f" ± {sem:.0e}")
    decimals = max(0, 3 - math.floor(math.log10(size))) if size else 0
    return f"{mean:.{decimals}f}" + ("" if sem is None else f" ± {sem:.{decimals}f}")


def signed(number: float) -> str:
    """Three significant digits, with no exponent for a plain number of thousands."""
    if number == 0:
        return "0"
    return f"{number:+.0f}" if 999.5 <= abs(number) < 1e6 else f"{number:+.3g}"


def with_interval(effect: float, low: float, high: float, unit: str = "", between: str = " ") -> str:
    return f"{signed(effect)}{unit}" + f"{between}[{signed(low)}, {signed(high)}]" * math.isfinite(low)


def in_words(verdict: Verdict, claimed: float | None, unit: str = "") -> str:
    word = "No verdict" if verdict.verdict == "not tested" else verdict.verdict.capitalize()
    text = f"{word}: {verdict.detail}." if verdict.detail else f"{word}."
    if not verdict.seeds:
        return text
    interval = f"95% interval {signed(verdict.low)} to {signed(verdict.high)}; " * verdict.has_interval
    claim = f", where {claimed:+g}{unit} was claimed" if claimed else ""
    return f"{text} The effect is {signed(verdict.effect)}{unit} ({interval}{_basis(verdict)}){claim}."


def contrast_heading(results: Results, column: str) -> str:
    return results.columns[column].heading + ("" if results.direction(column) else " (difference)")


def contrast_cell(contrast: Contrast, between: str = "\n") -> str:
    if not (effect := contrast.effect):
        return contrast.obstacle
    size = f"{signed(effect.mean)} (n={effect.seeds})"
    return size + between + (contrast.obstacle or f"[{', '.join(map(signed, contrast.interval or ()))}]")


def _basis(verdict: Verdict) -> str:
    if verdict.folds:
        return f"{verdict.seeds} × {verdict.folds} folds"
    return f"{verdict.seeds} pairs" + f", {verdict.test_rows:,} test rows" * bool(verdict.test_rows)


def _results_table(results: Results) -> ReportTable:
    published = {
        name: _figures(results, name) if results.comparable(name) else {} for name in results.columns
    }
    rows = [
        [
            row.name,
            *(_cell(results, row.name, name, published[name].get(row.name)) for name in results.columns),
        ]
        for row in results.study.rows
    ]
    return ReportTable(["", *(column.heading for column in results.study.columns)], rows)


def _cell(results: Results, row: str, column: str, published: str | None) -> str:
    runs, values, lost = results.cells[row, column], results.values(row, column), results.lost(row, column)
    lines = [f"{count} of {len(runs)} {status}" for status, count in lost.items()]
    if values:
        flag = " †" * results.below_floor(row, column)
        lines.append(
            f"{'the rest: ' * bool(lost)}{with_error(*mean_and_sem(values))} (n={len(values)}){flag}"
        )
    waiting = Counter(run.status for run in runs if run.status in ("unfinished", "excluded"))
    lines += [f"{count} {status}" for status, count in waiting.items()]
    return "\n".join(lines + ["no data"] * (not runs) + [f"paper: {published}"] * bool(published))


def _figures(results: Results, column: str) -> dict[str, str]:
    published = results.study.published
    figures = {row: found for row in published.values if (found := published.figure(row, column))}
    decimals = published.decimals(column)
    return {row: " ± ".join(f"{number:.{decimals}f}" for number in found) for row, found in figures.items()}


def _contrast_table(results: Results, contrasts: list[Contrast]) -> ReportTable:
    """A grid like the results table, without the baseline's row or column."""
    if not (contrasts and (asked := results.study.contrasts)):
        return ReportTable([], [])
    rows: dict[str, list[str]] = {}
    for contrast in contrasts:
        rows.setdefault(contrast.row, [contrast.row]).append(contrast_cell(contrast))
    headings = [contrast_heading(results, name) for name in dict.fromkeys(c.column for c in contrasts)]
    base = (
        f"row “{asked.row}”" if asked.column is None else f"column “{results.columns[asked.column].heading}”"
    )
    return ReportTable(
        ["", *headings], list(rows.values()), f"Contrasts with the {base}: effect [Bonferroni interval]"
    )


def _published(results: Results) -> Iterator[str]:
    if results.study.published.values:
        yield f"Published figures: {results.study.published.source}."
    for name in results.columns:
        if not results.comparable(name) and (figures := _figures(results, name)):
            listed = "; ".join(f"{figure} for {row}" for row, figure in figures.items())
            yield f"The published {name} is not comparable with ours, so it is not in the table: {listed}."


def _placebo(results: Results) -> Iterator[str]:
    if results.study.placebo and any(PLACEBO_OVERRIDE in row.overrides for row in results.study.rows):
        yield (
            f"{PLACEBO} is {results.study.placebo} with each initial weight moved by one rounding step. "
            "An effect that it matches counts as noise."
        )


def _cap(results: Results) -> Iterator[str]:
    if results.manifest.capped:
        yield f"Seeds were added up to the cap {results.manifest.capped}, which left a claim undecided."


def _losses(results: Results) -> list[str]:
    lost = (run for runs in results.cells.values() for run in runs if run.status in LOST)
    return list(dict.fromkeys(f"{r.reference.folder} {r.status}: {r.cause.removesuffix('.')}." for r in lost))


def _exclusions(results: Results) -> list[str]:
    return [f"{run.reference.folder} is excluded: {run.excluded}." for run in results.runs if run.excluded]


def _missing(results: Results) -> list[str]:
    return list(dict.fromkeys(f"{c.column}: {c.missing}" for c in results.manifest.cells if c.missing))


def _provenance(results: Results) -> list[str]:
    records = list({run.reference.folder: run.record for run in results.runs if run.record}.values())
    if not records:
        return []
    facts = [record.provenance for record in records]
    commits = (f"{p.commit[:10]}{' with changes' * bool(p.dirty)}" if p.commit else "unknown" for p in facts)
    return [
        f"Data: {_distinct(record.data['name'] for record in records)}. "
        f"Seeds: {ranges([run.reference.seed for run in results.runs])}. "
        f"Commit: {_distinct(commits)}. Hardware: {_distinct(p.hardware for p in facts)}. "
        f"Backend: {_distinct(p.backend for p in facts)}. "
        f"{len(records):,} run{'s' * (len(records) > 1)} took "
        f"{sum(p.wall_seconds for p in facts) / 60:.1f} minutes in all."
    ]


def _few(lines: Iterable[str]) -> list[str]:
    distinct = list(dict.fromkeys(lines))
    left = len(distinct) - MAX_OF_A_KIND
    return distinct[:MAX_OF_A_KIND] + [f"The runs' records have {left:,} more such notes."] * (left > 0)


def _distinct(values: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(values))
