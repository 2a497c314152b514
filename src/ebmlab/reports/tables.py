"""Turn a study's results into tables and sentences of plain text, which every format then lays out."""

import math
from dataclasses import dataclass

from ebmlab.reports.headings import claim_name, column_heading, contrast_heading
from ebmlab.reports.notes import all_notes, legend, published_figures, terminal_notes
from ebmlab.reports.results import Contrast, Judgement, Results
from ebmlab.reports.rounding import EffectFormat, with_error, with_interval
from ebmlab.reports.statistics import Verdict
from ebmlab.store.manifests import Claim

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
        legend: The note that says how to read the tables, and how many seeds a cell has.
        notes: The notes under the tables, including the legend.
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
        self.legend = legend(results, self.verdicts, self.contrasts)
        self.notes = [self.legend, *all_notes(results, self.verdicts, self.contrasts)]

    def sentence(self, judged: Judgement) -> str:
        """State a claim as a question, and answer it with its verdict."""
        claim = judged.claim
        unit = effect_unit(claim)
        column = column_heading(self.results, claim.column).text(", ")
        sentences = [
            f"Does {claim.row} beat {claim.baseline} in {column}?",
            in_words(judged.verdict, claim.by, unit, self.results.usual_seeds),
        ]
        if judged.placebo is not None:
            sentences.append(f"The placebo's effect is {_placebo_effect(judged)}.")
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
            measured = with_interval(verdict.effect, verdict.low, verdict.high, unit, claim.by)
            if basis := _basis(verdict, self.results.usual_seeds):
                measured += f", {basis}"
        if judged.placebo is not None:
            measured += f"; placebo {_placebo_effect(judged)}"
        outcome = f"{verdict} ({self._scope(judged)})" if judged.scope else str(verdict)
        return [claim_name(self.results, claim), f"{claim.by:+g}{unit}", measured, outcome]


def effect_unit(claim: Claim) -> str:
    """Return "%" for a relative claim. Any other effect is in its metric's unit, and gets no sign."""
    return "%" if claim.relative else ""


def in_words(verdict: Verdict, claimed: float | None, unit: str = "", usual_seeds: int = 0) -> str:
    """State a verdict and its effect in sentences. The number of pairs is left out if it is the usual one."""
    word = "no verdict" if verdict.verdict == "not tested" else verdict.verdict
    if word[0].isascii():  # A capital β would read as a B.
        word = word.capitalize()
    text = f"{word}: {verdict.detail}." if verdict.detail else f"{word}."
    if not verdict.seeds:
        return text
    shown = _format_of(verdict, claimed or 0, unit)
    support = (
        [f"95% interval {shown.end(verdict.low)} to {shown.end(verdict.high)}"]
        if verdict.has_interval
        else []
    )
    if basis := _basis(verdict, usual_seeds):
        support.append(basis)
    text += f" The effect is {shown.effect(verdict.effect)}"
    if support:
        text += f" ({'; '.join(support)})"
    return f"{text}, where {claimed:+g}{unit} was claimed." if claimed else f"{text}."


def contrast_cell(contrast: Contrast, usual_seeds: int) -> str:
    """Format a contrast's effect with its interval, or with the reason why it has none."""
    if contrast.effect is None:
        return contrast.obstacle
    text = with_interval(contrast.effect.mean, *(contrast.interval or (-math.inf, math.inf)))
    text += _unusual_count(contrast.effect.seeds, usual_seeds)
    return text if contrast.interval else f"{text}\n{contrast.obstacle}"


def _format_of(verdict: Verdict, claimed: float, unit: str) -> EffectFormat:
    return EffectFormat.of(verdict.effect, verdict.low, verdict.high, unit, claimed)


def _placebo_effect(judged: Judgement) -> str:
    """Format the placebo's effect with the same digits as the claim's."""
    assert judged.placebo is not None
    return _format_of(judged.verdict, judged.claim.by, effect_unit(judged.claim)).effect(judged.placebo)


def _basis(verdict: Verdict, usual_seeds: int) -> str:
    """Say how much data an effect rests on, besides the usual number of seeds."""
    parts = [f"{verdict.seeds} pairs"] if verdict.seeds != usual_seeds else []
    if verdict.folds:
        parts.append(f"{verdict.folds} folds")
    elif verdict.test_rows:
        parts.append(f"{verdict.test_rows:,} test rows")
    return ", ".join(parts)


def _unusual_count(seeds: int, usual_seeds: int) -> str:
    return "" if seeds == usual_seeds else f" (n={seeds})"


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
        score = with_error(*summary.numbers)
        if not lines:  # A remark such as "1 of 3 diverged" gives the count itself.
            score += _unusual_count(summary.seeds, results.usual_seeds)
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
        rows.setdefault(contrast.row, [contrast.row]).append(contrast_cell(contrast, results.usual_seeds))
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
