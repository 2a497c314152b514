"""Give a verdict on anyone's CSV file of methods, seeds and scores, for `ebmlab verdict`."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ebmlab.errors import InputError
from ebmlab.files.tables.names import tidy
from ebmlab.files.tables.numbers import NAN, NumberColumn, find_decimal_mark
from ebmlab.files.tables.sniffing import CsvRow, CsvText, sniff
from ebmlab.files.text import read_lines
from ebmlab.reports.console import make_console
from ebmlab.reports.directions import Better, direction_from_name
from ebmlab.reports.statistics import verdict
from ebmlab.reports.tables import in_words
from ebmlab.reports.terminal import WIDTH

MAX_LISTED = 20
# The values of a column called "State" or "status", as wandb's exports and our own CSV files have them.
FAILED_STATES = ("crashed", "failed", "killed", "diverged", "collapsed")
UNFINISHED_STATES = ("running", "pending", "unfinished")


class ScoreColumns(NamedTuple):
    """Hold the names of the columns to read."""

    method: str
    seed: str
    score: str


class ScoreRow(NamedTuple):
    """Hold the text of one row. `state` is in lower case, and empty if the file has no such column."""

    line: int
    method: str
    seed: str
    score: str
    state: str


def show_verdict(
    path: Path,
    columns: ScoreColumns,
    baseline: str,
    candidate: str,
    *,
    claimed: float | None = None,
    margin: float | None = None,
    planned: int | None = None,
    better: Better | None = None,
    decimal: str | None = None,
) -> int:
    """Print whether the candidate beats the baseline, and return the exit code.

    `claimed`, `margin` and `planned` are those of `ebmlab.verdict`. By default, `better` follows from the
    name of the score column, and `decimal` from its numbers.
    """
    baseline, candidate = _normalised(baseline), _normalised(candidate)
    if baseline == candidate:
        raise InputError(f"the baseline and the candidate are both {baseline!r}")
    scores = _read_scores(path, columns, baseline, candidate, decimal)
    better = better or _direction(columns.score)
    found = verdict(scores[baseline].values(), scores[candidate].values(), claimed, planned, better, margin)
    if found.verdict in ("failed", "diverged"):
        without_score = [
            f"{method}, seed {seed}"
            for method, by_seed in scores.items()
            for seed, score in by_seed.items()
            if score is None or not math.isfinite(score)
        ]
        found = replace(found, detail=f"no finite score for {_listed(without_score, '; ')}")
    question = f"Does {candidate} beat {baseline} in {columns.score}, where {better} is better?"
    console = make_console()
    width = min(WIDTH, console.width)
    console.print(f"{question}\n{in_words(found, claimed)}", width=width)
    if found.verdict == "inconclusive" and planned is None:
        advice = (
            "If the number of seeds was fixed before you saw a score, --planned gives a narrower interval."
        )
        console.print(advice, width=width)
    return 0


def _direction(column: str) -> Better:
    """Return the direction that the score column's name implies, or ask for one."""
    if _column_key(column) == "score":
        return "higher"
    better = direction_from_name(column)
    if better is None:
        raise InputError(
            f"the name {column!r} does not say whether a higher or a lower value is better. "
            "Add --better higher or --better lower."
        )
    return better


def _read_scores(
    path: Path, columns: ScoreColumns, baseline: str, candidate: str, decimal: str | None
) -> dict[str, dict[str, float | None]]:
    """Return the two methods' scores by seed, with the seeds in one order. None is a failed seed."""
    text = sniff(path, read_lines(path), lambda cells: _is_header(cells, columns))
    rows = list(_rows(text, columns))
    paired = _paired(path, rows, baseline, candidate)
    scored = sorted(
        row for by_seed in paired.values() for row in by_seed.values() if row.state not in FAILED_STATES
    )
    # Other methods' scores count only if those of these two do not show the decimal mark.
    cells = ((row.line, row.score) for row in scored + rows)
    reader = NumberColumn(
        f"{path}, line", columns.score, decimal or find_decimal_mark(path, cells, text.delimiter)
    )
    values = reader.read([row.score for row in scored], [row.line for row in scored])
    # A score that is written as NaN is that of a seed that diverged. One that is missing is of a failed seed.
    scores = {
        row: float(value)
        for row, value in zip(scored, values, strict=True)
        if not math.isnan(value) or row.score.lower() in NAN
    }
    return {
        method: {seed: scores.get(by_seed[seed]) for seed in paired[baseline]}
        for method, by_seed in paired.items()
    }


def _rows(text: CsvText, columns: ScoreColumns) -> Iterator[ScoreRow]:
    """Yield the rows below the header. A row may lack its last cells."""
    header = _header(text, columns)
    names = [_column_key(cell) for cell in header.cells]
    wanted = [_column_key(name) for name in columns]
    if repeated := [name for name in wanted if names.count(name) > 1]:
        raise InputError(f"{text.path}: two columns are named {repeated[0]!r}")
    positions = [names.index(name) for name in wanted]
    state_position = next((i for i, name in enumerate(names) if name in ("state", "status")), None)
    for line, cells in text.rows():
        if line <= header.line:
            continue
        if any(cells[len(names) :]):
            raise InputError(f"{text.path}, line {line} has more cells than the header's {len(names)}")
        cells += [""] * (len(names) - len(cells))
        method, seed, score = (cells[position] for position in positions)
        # A spreadsheet writes seed 1 as 1.0 once the column has a gap.
        seed = re.sub(r"^0*(\d+)([.,]0*)?$", r"\1", _normalised(seed))
        state = "" if state_position is None else cells[state_position].casefold()
        yield ScoreRow(line, _normalised(method), seed, score, state)


def _header(text: CsvText, columns: ScoreColumns) -> CsvRow:
    """Find the first row that names all the columns."""
    sample = text.sample()
    for row in sample:
        if _is_header(row.cells, columns):
            return row
    widest = max((row.cells for row in sample), key=len, default=[])
    missing = next(name for name in columns if not _is_header(widest, [name]))
    raise InputError(
        f"{text.path} has no column {missing!r}. --method, --seed and --score choose among: {_listed(widest)}"
    )


def _is_header(cells: list[str], names: Sequence[str]) -> bool:
    return set(map(_column_key, names)) <= set(map(_column_key, cells))


def _paired(
    path: Path, rows: list[ScoreRow], baseline: str, candidate: str
) -> dict[str, dict[str, ScoreRow]]:
    """Return the two methods' rows by seed, and check that both have finished each seed exactly once."""
    found: dict[str, dict[str, ScoreRow]] = {baseline: {}, candidate: {}}
    for row in rows:
        if row.method not in found:
            continue
        subject = f"{path}, line {row.line}: {row.method}"
        if not row.seed:
            raise InputError(f"{subject} has no seed")
        if row.state in UNFINISHED_STATES:
            raise InputError(f"{subject} is still {row.state} for seed {row.seed}")
        if earlier := found[row.method].get(row.seed):
            raise InputError(f"{subject} has seed {row.seed} again, after line {earlier.line}")
        found[row.method][row.seed] = row
    for method, other in ((baseline, candidate), (candidate, baseline)):
        if not found[method]:
            choices = list(dict.fromkeys(row.method for row in rows if row.method))
            raise InputError(f"{path} has no method {method!r}. The methods: {_listed(choices)}")
        if missing := [seed for seed in found[other] if seed not in found[method]]:
            raise InputError(f"{path}: {method} lacks seed {_listed(missing)}, which {other} has")
    return found


def _normalised(text: str) -> str:
    """Compose accents and collapse white space, so that texts that look equal are equal."""
    return " ".join(tidy(text).split())


def _column_key(name: str) -> str:
    return _normalised(name).casefold()


def _listed(names: Sequence[str], separator: str = ", ") -> str:
    if not names:
        return "none"
    listed = separator.join(names[:MAX_LISTED])
    if len(names) > MAX_LISTED:
        listed += f" and {len(names) - MAX_LISTED:,} more"
    return listed
