"""Turn a study's results into tables and sentences of plain text, which every format then lays out."""

import math
from dataclasses import dataclass

from ebmlab.reports.headings import claim_name, column_heading, contrast_heading
from ebmlab.reports.notes import all_notes, published_figures, terminal_notes
from ebmlab.reports.results import Contrast, Judgement, Results
from ebmlab.reports.statistics import Verdict
from ebmlab.store.manifests import Claim

__all__ = [
    "REDUCED",
    "Content",
    "ReportTable",
    "contrast_cell",
    "contrast_heading",
    "effect_unit",
    "in_words",
    "signed",
    "with_error",
    "with_interval",
]

REDUCED = "reduced protocol"  # This marks a verdict on a paper's claim, from runs that are not the paper's.


@dataclass(frozen=True)
class ReportTable:
    """A table holds its cells as plain text. A newline in a cell is a line break."""

    header: list[str]
    rows: list[list[str]]
    title: str = ""


class Content:
    """The content of a study's report is computed once, for all formats.

    Attributes:
        results: The study's results.
        title: The report's title.
        verdicts: The judgement of each claim.
        contrasts: The exploratory comparisons.
        results_table: The table of cells.
        verdict_table: The table of claims, with a row for each of `verdicts`.
        contrast_table: The table of contrasts.
        tables: Those of the three tables that have rows.
        notes: The notes under the tables.
    """

    def __init__(self, results: Results) -> None:
        self.results = results
        self.title = results.title
        self.verdicts = [results.judge(claim) for claim in results.study.claims]
        self.contrasts = results.contrasts()
        self.results_table = _results_table(results)
        self.verdict_table = ReportTable(
            ["Claim", "Claimed", "Effect [95% interval]", "Verdict"],
            [self._verdict_row(judged) for judged in self.verdicts],
        )
        self.contrast_table = _contrast_table(results, self.contrasts)
        tables = (self.results_table, self.verdict_table, self.contrast_table)
        self.tables = [table for table in tables if table.rows]
        self.notes = all_notes(results, self.verdicts, self.contrasts)

    def sentence(self, judged: Judgement) -> str:
        """State a claim as a question, and answer it with its verdict."""
        claim = judged.claim
        unit = effect_unit(claim)
        column = column_heading(self.results, claim.column).text(", ")
        sentences = [
            f"Does {claim.row} beat {claim.baseline} in {column}?",
            in_words(judged.verdict, claim.by, unit),
        ]
        if judged.placebo is not None:
            sentences.append(f"The placebo's effect is {signed(judged.placebo)}{unit}.")
        if judged.scope:
            article = "a " if self._is_about_a_paper(claim) else ""
            sentences.append(f"This is {article}{self._scope(judged)}.")
        return " ".join(sentences)

    def brief_notes(self) -> list[str]:
        """Return the few notes that the terminal shows."""
        return terminal_notes(self.results, self.verdicts, self.contrasts)

    def _is_about_a_paper(self, claim: Claim) -> bool:
        return bool(self.results.study.published.values or claim.paper_metrics)

    def _scope(self, judged: Judgement) -> str:
        differences = " and ".join(judged.scope)
        return f"{REDUCED}: {differences}" if self._is_about_a_paper(judged.claim) else f"for {differences}"

    def _verdict_row(self, judged: Judgement) -> list[str]:
        claim = judged.claim
        verdict = judged.verdict
        unit = effect_unit(claim)
        measured = ""
        if verdict.seeds:
            measured = f"{with_interval(verdict.effect, verdict.low, verdict.high, unit)}, {_basis(verdict)}"
        if judged.placebo is not None:
            measured += f"; placebo {signed(judged.placebo)}{unit}"
        outcome = f"{verdict} ({self._scope(judged)})" if judged.scope else str(verdict)
        return [claim_name(self.results, claim), f"{claim.by:+g}{unit}", measured, outcome]


def effect_unit(claim: Claim) -> str:
    """Return "%" for a relative claim. Any other effect is in its metric's unit, and gets no sign."""
    return "%" if claim.relative else ""


def with_error(mean: float, sem: float | None = None) -> str:
    """Format a mean to four significant digits, and its standard error to the same decimal place."""
    size = max(abs(mean), sem or 0)
    if size and not 1e-3 <= size < 1e6:
        return f"{mean:.1e}" if sem is None else f"{mean:.1e} ± {sem:.0e}"
    decimals = max(0, 3 - math.floor(math.log10(size))) if size else 0
    return f"{mean:.{decimals}f}" if sem is None else f"{mean:.{decimals}f} ± {sem:.{decimals}f}"


def signed(number: float) -> str:
    """Format a number with its sign and three significant digits. Thousands get no exponent."""
    if number == 0:
        return "0"
    return f"{number:+.0f}" if 999.5 <= abs(number) < 1e6 else f"{number:+.3g}"


def with_interval(effect: float, low: float, high: float, unit: str = "") -> str:
    """Format an effect as "+1.2 [-0.3, +2.7]". An infinite interval is left out."""
    size = f"{signed(effect)}{unit}"
    return f"{size} [{signed(low)}, {signed(high)}]" if math.isfinite(low) else size


def in_words(verdict: Verdict, claimed: float | None, unit: str = "") -> str:
    """State a verdict and its effect in sentences."""
    word = "no verdict" if verdict.verdict == "not tested" else verdict.verdict
    if word[0].isascii():  # A capital β would read as a B.
        word = word.capitalize()
    text = f"{word}: {verdict.detail}." if verdict.detail else f"{word}."
    if not verdict.seeds:
        return text
    basis = _basis(verdict)
    if verdict.has_interval:
        basis = f"95% interval {signed(verdict.low)} to {signed(verdict.high)}; {basis}"
    claim = f", where {claimed:+g}{unit} was claimed" if claimed else ""
    return f"{text} The effect is {signed(verdict.effect)}{unit} ({basis}){claim}."


def contrast_cell(contrast: Contrast, between: str = "\n") -> str:
    """Format a contrast's effect, then `between`, and then its interval or the reason why it has none."""
    if contrast.effect is None:
        return contrast.obstacle
    size = f"{signed(contrast.effect.mean)} (n={contrast.effect.seeds})"
    if contrast.interval is None:
        return f"{size}{between}{contrast.obstacle}"
    low, high = contrast.interval
    return f"{size}{between}[{signed(low)}, {signed(high)}]"


def _basis(verdict: Verdict) -> str:
    """Say how much data an effect rests on."""
    if verdict.folds:
        return f"{verdict.seeds} × {verdict.folds} folds"
    if verdict.test_rows:
        return f"{verdict.seeds} pairs, {verdict.test_rows:,} test rows"
    return f"{verdict.seeds} pairs"


def _results_table(results: Results) -> ReportTable:
    published = {
        column: published_figures(results, column) if results.comparable(column) else {}
        for column in results.columns
    }
    rows = []
    for row in results.study.rows:
        cells = [_cell(results, row.name, name, published[name].get(row.name)) for name in results.columns]
        rows.append([row.name, *cells])
    return ReportTable(["", *(column_heading(results, name).text() for name in results.columns)], rows)


def _cell(results: Results, row: str, column: str, published: str | None) -> str:
    summary = results.summary(row, column)
    lines = summary.remarks()
    if summary.numbers:
        score = f"{with_error(*summary.numbers)} (n={summary.statuses['finished']})"
        if summary.below_floor:
            score += " †"
        # The mean of the surviving seeds flatters a row, so it comes after the lost ones.
        if summary.has_lost_seeds:
            lines.append(f"the rest: {score}")
        else:
            lines.insert(0, score)
    if published:
        lines.append(f"paper: {published}")
    return "\n".join(lines)


def _contrast_table(results: Results, contrasts: list[Contrast]) -> ReportTable:
    """Lay the contrasts out like the results table, without the baseline's row or column."""
    asked = results.study.contrasts
    if not (contrasts and asked):
        return ReportTable([], [])
    rows: dict[str, list[str]] = {}
    for contrast in contrasts:
        rows.setdefault(contrast.row, [contrast.row]).append(contrast_cell(contrast))
    columns = dict.fromkeys(contrast.column for contrast in contrasts)
    if asked.column is None:
        baseline = f"row “{asked.row}”"
    else:
        baseline = f"column “{results.columns[asked.column].heading}”"
    return ReportTable(
        header=["", *(contrast_heading(results, column) for column in columns)],
        rows=list(rows.values()),
        title=f"Contrasts with the {baseline}: effect [Bonferroni interval]",
    )
