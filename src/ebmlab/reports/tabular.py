r"""Each table as a bare `tabular` to `\input`. It needs only booktabs, so phantoms align its numbers."""

import math
import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from numpy import format_float_positional

from ebmlab.reports.latex import escaped
from ebmlab.reports.results import LOST, NOISE, TOO_SMALL, Results
from ebmlab.reports.statistics import mean_and_sem
from ebmlab.reports.tables import Content
from ebmlab.reports.words import heading

NAME_WIDTH, HEADING_WIDTH = 36, 12  # in letters
MAX_DECIMALS = 5  # a column that would need more gets powers of ten
BLANK = "_"  # in a number, for the room of a digit


@dataclass
class Cell:
    numbers: tuple[float, ...] = ()  # a value; with its SEM; or with the two ends of its interval
    remarks: list[str] = field(default_factory=list)  # each on a line of its own
    competes: bool = False  # for the bold of its column
    mark: str = ""
    decimals: int = 99  # that a published figure has


def tabulars(content: Content) -> dict[str, str]:
    """By the ends of their files' names."""
    found = {"-table.tex": _results(content.results)}
    if content.verdicts:
        found["-verdicts.tex"] = _verdicts(content)
    if content.contrasts:
        found["-contrasts.tex"] = _contrasts(content)
    return found


def _results(results: Results) -> str:
    counts = Counter(len(runs) for runs in results.cells.values() if runs)
    seeds = counts.most_common(1)[0][0] if counts else 0
    names, rows = [], []
    for row in results.study.rows:
        names.append(_lines(row.name, NAME_WIDTH, "l"))
        rows.append([_result(results, row.name, column, seeds) for column in results.columns])
        published = [_published(results, row.name, column) for column in results.columns]
        if any(cell.numbers for cell in published):
            names.append(r"\quad\textit{published}")
            rows.append(published)
    header, columns = [""], [names]
    for column, cells in zip(results.columns, zip(*rows, strict=True), strict=True):
        arrow = {1: r"\,$\uparrow$", -1: r"\,$\downarrow$", 0: ""}[direction := results.direction(column)]
        header.append(_lines(heading(column, results), HEADING_WIDTH, "r", "b", arrow))
        columns.append(_column(cells, direction))
    notes = [f"Mean ± SEM over {seeds} seeds." if seeds > 1 else "One seed."]
    notes += ["Bold is the best mean as printed, among cells that lost no seed."]
    if any(cell.mark for row in rows for cell in row):
        notes.append(f"† does not beat {results.study.floor}.")
    if len(names) > len(results.study.rows):
        notes.append(f"Published: {results.study.published.source}.")
    return _tabular(results, "l" + "r" * len(results.columns), header, columns, notes)


def _result(results: Results, row: str, column: str, seeds: int) -> Cell:
    runs, values = results.cells[row, column], results.values(row, column)
    counts = Counter(run.status for run in runs if run.value is None)
    remarks = [f"{count} of {len(runs)} {status}" for status, count in counts.items()]
    if len(runs) != seeds and not remarks:
        remarks = [f"{len(runs)} seed{'s' * (len(runs) > 1)}" if runs else "no data"]
    mark = r"\rlap{$^\dagger$}" * results.below_floor(row, column)
    return Cell(mean_and_sem(values) if values else (), remarks, not counts.keys() & set(LOST), mark)


def _published(results: Results, row: str, column: str) -> Cell:
    if not results.comparable(column):
        return Cell()
    return Cell(
        results.study.published.figure(row, column), decimals=results.study.published.decimals(column)
    )


def _verdicts(content: Content) -> str:
    results, names, effects, verdicts = content.results, [], [], []
    scopes = dict.fromkeys(scope for judged in content.verdicts for scope in judged.scope)
    for judged in content.verdicts:
        claim, verdict = judged.claim, judged.verdict
        name = f"{claim.row} beats {claim.baseline}: {heading(claim.column, results)}"
        names.append(_lines(name + " (%)" * claim.relative, 2 * NAME_WIDTH, "l"))
        numbers = (verdict.effect, verdict.low, verdict.high)[: 3 if verdict.has_interval else 1]
        effects.append(Cell(numbers if verdict.seeds else ()))
        reason = "".join(
            f"\n({reason})" for reason in (TOO_SMALL, NOISE) if verdict.detail.startswith(reason)
        )
        verdicts.append(_lines(verdict.verdict + reason, NAME_WIDTH, "l"))
    sizes = [format_float_positional(judged.claim.by, trim="-", sign=True) for judged in content.verdicts]
    claimed = _column(
        [Cell((float(size),), decimals=len(size.partition(".")[2])) for size in sizes], signed=True
    )
    pairs = [str(judged.verdict.seeds or "") for judged in content.verdicts]
    header = ["Claim", "Claimed", escaped("Effect [95% interval]"), "Pairs", "Verdict"]
    notes = ["An effect is the difference paired by seed; positive is better."]
    notes += [f"The verdicts are for {' and '.join(scopes)}."] * bool(scopes)
    columns = [names, claimed, _column(effects, signed=True), pairs, verdicts]
    return _tabular(results, "lrrrl", header, columns, notes)


def _contrasts(content: Content) -> str:
    results, cells = content.results, {}
    for contrast in content.contrasts:
        numbers = (contrast.effect.mean, *(contrast.interval or ())) if contrast.effect else ()
        cells[contrast.row, contrast.column] = Cell(numbers, [contrast.obstacle] * bool(contrast.obstacle))
    rows, columns = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    titles = (heading(name, results) + " (difference)" * (not results.direction(name)) for name in columns)
    header = ["", *(_lines(title, 2 * HEADING_WIDTH, "r", "b") for title in titles)]
    body = [[_lines(row, NAME_WIDTH, "l") for row in rows]]
    body += [_column([cells.get((row, name), Cell()) for row in rows], signed=True) for name in columns]
    notes = [f"{content.contrast_table.title}. Positive is better, or larger for a difference."]
    return _tabular(results, "l" + "r" * len(columns), header, body, notes)


def _column(cells: Sequence[Cell], direction: int = 0, signed: bool = False) -> list[str]:
    """With one number of decimals, and each part of a cell as wide as it is in any other."""
    decimals = _decimals([cell.numbers for cell in cells if cell.numbers], 3 if signed else 4)
    powers = [_power(cell.numbers) if decimals is None else 0 for cell in cells]
    texts = [
        [_digits(number / 10.0**power, decimals, cell.decimals, signed) for number in cell.numbers]
        for cell, power in zip(cells, powers, strict=True)
    ]
    means = [
        float(text[0]) if text and cell.competes else None for cell, text in zip(cells, texts, strict=True)
    ]
    scores = [
        None if mean is None else direction * mean * 10.0**p for mean, p in zip(means, powers, strict=True)
    ]
    contested = direction and sum(bool(cell.competes or cell.remarks) for cell in cells) > 1
    best = max((score for score in scores if score is not None), default=math.nan) if contested else math.nan

    widths = [max(len(text[i]) for text in texts if text[i:]) for i in range(max(map(len, texts)))]
    exponents = [str(power) for power in powers]
    longest = max(exponents, key=len)
    found = []
    for cell, text, score, exponent in zip(cells, texts, scores, exponents, strict=True):
        lines = [rf"{{\scriptsize {escaped(remark)}}}" for remark in cell.remarks]
        if text:
            # This bold is as wide as the plain type, and \textbf's is not.
            mean = rf"{{\fontseries{{b}}\selectfont {_set(text[0])}}}" if score == best else _set(text[0])
            line = mean + _spread(text[1:], widths[1:])
            if decimals is None:
                room = _phantom(longest[: len(longest) - len(exponent)])
                before, after = "()" if widths[1:] else ("", "")
                after += rf"${{\times}}10^{{{exponent}{room}}}$"
                line = before + line + after if exponent != "0" else line + _phantom(after)
            lines.insert(0, line + cell.mark)
        found.append(_stacked(lines, "r", "t"))
    return found


def _decimals(cells: list[tuple[float, ...]], digits: int) -> int | None:
    """So many digits of the largest value and two of the smallest, or None if that takes powers of ten."""
    sizes = [size for numbers in cells if (size := max(map(abs, numbers)))]
    if not sizes:
        return 0
    largest, smallest = (math.floor(math.log10(size)) for size in (max(sizes), min(sizes)))
    needed = max(0, 1 - smallest)
    return (
        None if needed > MAX_DECIMALS or largest > 5 else max(needed, min(MAX_DECIMALS, digits - 1 - largest))
    )


def _power(numbers: tuple[float, ...]) -> int:
    return int(f"{max(map(abs, numbers), default=0):.2e}".partition("e")[2])


def _digits(number: float, decimals: int | None, known: int, signed: bool) -> str:
    text = f"{number:{'+' * signed}.{2 if decimals is None else decimals}f}"
    unknown = max(0, (decimals or 0) - known)
    return text[: len(text) - unknown] + BLANK * unknown


def _spread(texts: list[str], widths: list[int]) -> str:
    """The SEM or the interval, or the room for it."""
    if not widths:
        return ""
    if not texts:
        signs = "+" * (len(widths) > 1)
        return _phantom(_spread([f"{signs}0.".ljust(width, "0") for width in widths], widths))
    padded = [_set(text.rjust(width, BLANK)) for text, width in zip(texts, widths, strict=True)]
    text = rf"\,$\pm$\,{padded[0]}" if len(padded) == 1 else f" [{', '.join(padded)}]"
    return rf"{{\scriptsize{{}}{text}}}" if text[0] == " " else rf"{{\scriptsize{text}}}"


def _set(number: str) -> str:
    number = re.sub(f"{BLANK}+", lambda room: _phantom("0" * len(room[0])), number)
    return re.sub(r"[+-]", r"$\g<0>$", re.sub(r"\.(\\phantom\{)", r"\1.", number))


def _phantom(text: str) -> str:
    return rf"\phantom{{{text}}}" if text else ""


def _lines(text: str, width: int, side: str, edge: str = "t", end: str = "") -> str:
    lines = [
        escaped(line)
        for part in text.splitlines()
        for line in textwrap.wrap(part, width, break_long_words=False)
    ]
    return _stacked([*lines[:-1], "".join(lines[-1:]) + end], side, edge)


def _stacked(lines: list[str], side: str, edge: str) -> str:
    text = r" \\ ".join(lines)
    return rf"\begin{{tabular}}[{edge}]{{@{{}}{side}@{{}}}}{text}\end{{tabular}}" if lines[1:] else text


def _tabular(
    results: Results, sides: str, header: list[str], columns: list[list[str]], notes: list[str]
) -> str:
    lines = [rf"\begin{{tabular}}{{@{{}}{sides}@{{}}}}", "% Needs booktabs. For your caption:"]
    lines += [f"% {escaped(' '.join(note.split()))}" for note in (f"{results.title}.", *notes)]
    top, *body = (" & ".join(row) + r" \\" for row in (header, *zip(*columns, strict=True)))
    lines += [r"\toprule", top, r"\midrule", *body, r"\bottomrule"]
    for stand_in in results.manifest.stand_ins:  # a column may have the name of data that was not used
        lines.append(rf"\multicolumn{{{len(sides)}}}{{@{{}}l}}{{\scriptsize On {escaped(stand_in)}}} \\")
    return "\n".join([*lines, r"\end{tabular}", ""])
