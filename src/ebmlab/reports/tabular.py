r"""Write each table as a bare LaTeX `tabular`, which a paper can `\input`.

The tables need no package but booktabs, so `\phantom` pads their numbers to line up the decimal points.
"""

import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

from numpy import format_float_positional

from ebmlab.reports.headings import Heading, claim_name, column_heading
from ebmlab.reports.latex import escaped, stacked
from ebmlab.reports.results import Judgement, Results
from ebmlab.reports.tables import Content
from ebmlab.reports.words import heading

NAME_WIDTH = 36  # A row's name wraps after this many letters.
HEADING_WIDTH = 12  # A column's heading wraps after this many.
MAX_DECIMALS = 5  # A column that would need more gets powers of ten.
BLANK = "_"  # In a formatted number, this stands for a space as wide as a digit.
_ARROWS = {1: r"\,$\uparrow$", -1: r"\,$\downarrow$", 0: ""}


@dataclass
class NumberCell:
    """A cell holds its numbers unformatted, because a whole column is formatted together.

    Attributes:
        numbers: A value, alone or followed by its SEM or by the two ends of its interval.
        remarks: Lines of small print under the numbers.
        competes: Whether the cell can be the best of its column, which is set in bold.
        mark: LaTeX to follow the numbers.
        known_decimals: How many decimals a published figure has. Any further ones are left blank.
    """

    numbers: tuple[float, ...] = ()
    remarks: list[str] = field(default_factory=list)
    competes: bool = False
    mark: str = ""
    known_decimals: int | None = None


def tabulars(content: Content) -> dict[str, str]:
    """Return each table's LaTeX, under the ending of its file's name."""
    tables = {"-table.tex": _results_table(content.results)}
    if content.verdicts:
        tables["-verdicts.tex"] = _verdict_table(content)
    if content.contrasts:
        tables["-contrasts.tex"] = _contrast_table(content)
    return tables


def _results_table(results: Results) -> str:
    usual_seeds = results.usual_seeds
    names = []
    rows = []
    for row in results.study.rows:
        names.append(_wrapped(row.name, NAME_WIDTH, "l"))
        rows.append([_result_cell(results, row.name, column, usual_seeds) for column in results.columns])
        published = [_published_cell(results, row.name, column) for column in results.columns]
        if any(cell.numbers for cell in published):
            names.append(r"\quad\textit{published}")
            rows.append(published)

    headings = [_heading(results, column) for column in results.columns]
    header = [""]
    columns = [names]
    for position, column in enumerate(results.columns):
        direction = results.direction(column)
        header.append(_wrapped(headings[position].title, HEADING_WIDTH, "r", "b", _ARROWS[direction]))
        columns.append(_format_column([row[position] for row in rows], direction))

    notes = [f"Mean ± SEM over {usual_seeds} seeds." if usual_seeds > 1 else "One seed."]
    notes.append("Bold is the best mean as printed, among cells that lost no seed.")
    if any(cell.mark for row in rows for cell in row):
        notes.append(f"† does not beat {results.study.floor}.")
    if len(names) > len(results.study.rows):
        notes.append(f"Published: {results.study.published.source}.")
    alignments = "l" + "r" * len(results.columns)
    return _tabular(results, alignments, [*_metric_spans(headings), _row(header)], columns, notes)


def _result_cell(results: Results, row: str, column: str, usual_seeds: int) -> NumberCell:
    summary = results.summary(row, column)
    remarks = summary.remarks()
    if summary.seeds != usual_seeds and not remarks:
        remarks = ["1 seed" if summary.seeds == 1 else f"{summary.seeds} seeds"]
    mark = r"\rlap{$^\dagger$}" if summary.below_floor else ""
    return NumberCell(summary.numbers, remarks, competes=not summary.has_lost_seeds, mark=mark)


def _published_cell(results: Results, row: str, column: str) -> NumberCell:
    if not results.comparable(column):
        return NumberCell()
    published = results.study.published
    return NumberCell(published.figure(row, column), known_decimals=published.decimals(column))


def _verdict_table(content: Content) -> str:
    results = content.results
    verdicts = content.verdicts
    columns = [
        [_claim_text(results, judged) for judged in verdicts],
        _format_column([_claimed_cell(judged) for judged in verdicts], signed=True),
        _format_column([_effect_cell(judged) for judged in verdicts], signed=True),
        [str(judged.verdict.seeds or "") for judged in verdicts],
        [_verdict_text(judged) for judged in verdicts],
    ]
    header = ["Claim", "Claimed", escaped("Effect [95% interval]"), "Pairs", "Verdict"]
    notes = ["An effect is the difference paired by seed; positive is better."]
    if scopes := dict.fromkeys(scope for judged in verdicts for scope in judged.scope):
        notes.append(f"The verdicts are for {' and '.join(scopes)}.")
    notes += dict.fromkeys(
        f"Supported is {judged.verdict.detail}." for judged in verdicts if judged.verdict.provisional
    )
    if any(judged.mixed_devices.pairs for judged in verdicts):
        notes.append("A pair of runs across devices does not share its noise.")
    return _tabular(results, "lrrrl", [_row(header)], columns, notes)


def _claim_text(results: Results, judged: Judgement) -> str:
    claim = judged.claim
    name = claim_name(results, claim, heading(claim.column, results))
    return _wrapped(f"{name}, in % of the baseline" if claim.relative else name, 2 * NAME_WIDTH, "l")


def _claimed_cell(judged: Judgement) -> NumberCell:
    decimals = format_float_positional(judged.claim.by, trim="-").partition(".")[2]
    return NumberCell((judged.claim.by,), known_decimals=len(decimals))


def _effect_cell(judged: Judgement) -> NumberCell:
    verdict = judged.verdict
    if not verdict.seeds:
        return NumberCell()
    if not verdict.has_interval:
        return NumberCell((verdict.effect,))
    return NumberCell((verdict.effect, verdict.low, verdict.high))


def _verdict_text(judged: Judgement) -> str:
    lines = [judged.verdict.verdict, *(f"({caveat})" for caveat in judged.caveats)]
    return _wrapped("\n".join(lines), NAME_WIDTH, "l")


def _contrast_table(content: Content) -> str:
    results = content.results
    cells = {}
    for contrast in content.contrasts:
        numbers = (contrast.effect.mean, *(contrast.interval or ())) if contrast.effect else ()
        remarks = [contrast.obstacle] if contrast.obstacle else []
        if contrast.mixed_devices.pairs:
            remarks.append("across devices")
        cells[contrast.row, contrast.column] = NumberCell(numbers, remarks)
    row_names = list(dict.fromkeys(row for row, _ in cells))
    column_names = list(dict.fromkeys(column for _, column in cells))

    headings = [_heading(results, column) for column in column_names]
    header = [""]
    columns = [[_wrapped(row, NAME_WIDTH, "l") for row in row_names]]
    for column, (title, _) in zip(column_names, headings, strict=True):
        text = title if results.direction(column) else f"{title} (difference)"
        header.append(_wrapped(text, 2 * HEADING_WIDTH, "r", "b"))
        column_cells = [cells.get((row, column), NumberCell()) for row in row_names]
        columns.append(_format_column(column_cells, signed=True))
    notes = [f"{content.contrast_table.title}. Positive is better, or larger for a difference."]
    alignments = "l" + "r" * len(column_names)
    return _tabular(results, alignments, [*_metric_spans(headings), _row(header)], columns, notes)


def _heading(results: Results, column: str) -> Heading:
    return column_heading(results, column, heading(column, results))


def _metric_spans(headings: Sequence[Heading]) -> list[str]:
    """Return the lines that name each metric once, above the neighbouring columns that show it."""
    cells = [""]
    rules = []
    first = 2  # LaTeX counts columns from 1, and the first has the rows' names.
    for metric, group in groupby(metric for _, metric in headings):
        span = len(list(group))
        text = _wrapped(metric, span * HEADING_WIDTH, "c", "b")
        cells.append(rf"\multicolumn{{{span}}}{{c}}{{{text}}}")
        if metric:
            rules.append(rf"\cmidrule(l){{{first}-{first + span - 1}}}")
        first += span
    return [_row(cells), "".join(rules)] if rules else []


def _format_column(cells: Sequence[NumberCell], direction: int = 0, signed: bool = False) -> list[str]:
    """Format a column with one number of decimals, so that each part of a cell lines up with the others'."""
    decimals = _column_decimals([cell.numbers for cell in cells if cell.numbers], 3 if signed else 4)
    scientific = decimals is None
    powers = [_power_of_ten(cell.numbers) if scientific else 0 for cell in cells]
    digits = [
        [_digits(number / 10.0**power, decimals, cell.known_decimals, signed) for number in cell.numbers]
        for cell, power in zip(cells, powers, strict=True)
    ]
    printed_means = {
        position: float(digits[position][0]) * 10.0 ** powers[position]
        for position, cell in enumerate(cells)
        if cell.competes and cell.numbers
    }
    best = None
    if direction and sum(bool(cell.competes or cell.remarks) for cell in cells) > 1:
        best = max(printed_means.values(), key=lambda mean: direction * mean, default=None)

    parts = max(map(len, digits))
    spread_widths = [max(len(texts[part]) for texts in digits if texts[part:]) for part in range(1, parts)]
    longest_exponent = max(map(str, powers), key=len)
    formatted = []
    for position, cell in enumerate(cells):
        lines = [rf"{{\scriptsize {escaped(remark)}}}" for remark in cell.remarks]
        if cell.numbers:
            mean, *spread = digits[position]
            line = _typeset(mean)
            if best is not None and printed_means.get(position) == best:
                # This bold is as wide as the plain type, and \textbf's is not.
                line = rf"{{\fontseries{{b}}\selectfont {line}}}"
            line += _spread(spread, spread_widths)
            if scientific:
                line = _times_power(line, powers[position], longest_exponent, bracket=bool(spread_widths))
            lines.insert(0, line + cell.mark)
        formatted.append(stacked(lines, "r", "t"))
    return formatted


def _column_decimals(cells: list[tuple[float, ...]], digits: int) -> int | None:
    """Choose decimals that show `digits` of the largest value and two of the smallest.

    Return None if that takes powers of ten.
    """
    sizes = [max(map(abs, numbers)) for numbers in cells if any(numbers)]
    if not sizes:
        return 0
    largest = math.floor(math.log10(max(sizes)))
    smallest = math.floor(math.log10(min(sizes)))
    needed = max(0, 1 - smallest)
    if needed > MAX_DECIMALS or largest > 5:
        return None
    return max(needed, min(MAX_DECIMALS, digits - 1 - largest))


def _power_of_ten(numbers: tuple[float, ...]) -> int:
    """Return the exponent of the largest number, once that is rounded to three digits."""
    largest = max(map(abs, numbers), default=0)
    return int(f"{largest:.2e}".partition("e")[2])


def _times_power(line: str, power: int, longest_exponent: str, bracket: bool) -> str:
    """Append a power of ten, padded to the column's longest. A power of 0 leaves its space blank."""
    exponent = str(power)
    padding = _phantom(longest_exponent[: len(longest_exponent) - len(exponent)])
    ending = rf"${{\times}}10^{{{exponent}{padding}}}$"
    if bracket:
        ending = f"){ending}"
    if power == 0:
        return line + _phantom(ending)
    return f"({line}{ending}" if bracket else line + ending


def _digits(number: float, decimals: int | None, known_decimals: int | None, signed: bool) -> str:
    """Format one number, with `BLANK` for the decimals that are not known."""
    sign = "+" if signed else ""
    if decimals is None:
        return f"{number:{sign}.2f}"
    text = f"{number:{sign}.{decimals}f}"
    if known_decimals is None or known_decimals >= decimals:
        return text
    return text[: known_decimals - decimals].ljust(len(text), BLANK)


def _spread(texts: list[str], widths: list[int]) -> str:
    """Typeset an SEM or the two ends of an interval, or leave as much space if the cell has neither."""
    if not widths:
        return ""
    is_interval = len(widths) > 1
    if not texts:
        start = "+0." if is_interval else "0."
        return _phantom(_spread([start.ljust(width, "0") for width in widths], widths))
    padded = [_typeset(text.rjust(width, BLANK)) for text, width in zip(texts, widths, strict=True)]
    if is_interval:
        return rf"{{\scriptsize{{}} [{', '.join(padded)}]}}"
    return rf"{{\scriptsize\,$\pm$\,{padded[0]}}}"


def _typeset(number: str) -> str:
    """Turn a number's blanks into phantom digits, and its signs into mathematical ones."""
    number = re.sub(f"{BLANK}+", lambda blanks: _phantom("0" * len(blanks[0])), number)
    number = number.replace(r".\phantom{", r"\phantom{.")  # A point with no decimals after it is hidden too.
    return re.sub(r"[+-]", r"$\g<0>$", number)


def _phantom(text: str) -> str:
    return rf"\phantom{{{text}}}" if text else ""


def _wrapped(text: str, width: int, alignment: str, anchor: str = "t", suffix: str = "") -> str:
    """Escape a text and wrap it within one cell. The `suffix` is LaTeX, and ends the last line."""
    lines = [
        escaped(line)
        for paragraph in text.splitlines()
        for line in textwrap.wrap(paragraph, width, break_long_words=False)
    ]
    lines = lines or [""]
    lines[-1] += suffix
    return stacked(lines, alignment, anchor)


def _row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _tabular(
    results: Results, alignments: str, header_lines: list[str], columns: list[list[str]], notes: list[str]
) -> str:
    """Assemble a table. Its title and notes become comments, from which the user can write a caption."""
    lines = [rf"\begin{{tabular}}{{@{{}}{alignments}@{{}}}}", "% Needs booktabs. For your caption:"]
    lines += [f"% {escaped(' '.join(note.split()))}" for note in (f"{results.title}.", *notes)]
    lines += [r"\toprule", *header_lines, r"\midrule"]
    lines += [_row(cells) for cells in zip(*columns, strict=True)]
    lines.append(r"\bottomrule")
    for stand_in in results.manifest.stand_ins:  # A column may have the name of data that was not used.
        text = rf"\scriptsize On {escaped(stand_in)}"
        lines.append(_row([rf"\multicolumn{{{len(alignments)}}}{{@{{}}l}}{{{text}}}"]))
    return "\n".join([*lines, r"\end{tabular}", ""])
