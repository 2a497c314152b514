"""`ebmlab verdict`: a verdict from anyone's table of methods, seeds and scores."""

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from ebmlab.errors import InputError
from ebmlab.files.tables.sniffing import sniff
from ebmlab.files.text import read_lines
from ebmlab.reports.console import make_console
from ebmlab.reports.formats import WIDTH
from ebmlab.reports.statistics import verdict
from ebmlab.reports.tables import in_words

MAX_LISTED = 20
# The values of a column called "State" or "status", as wandb's exports and our own CSV files have them.
FAILED_STATES = ("crashed", "failed", "killed", "diverged", "collapsed")
UNFINISHED_STATES = ("running", "pending", "unfinished")
_NO_SCORE = ("", "-", "na", "n/a", "#n/a", "null", "none")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+")


class Line(NamedTuple):
    number: int
    method: str
    seed: str
    score: str
    state: str


def show_verdict(
    path: Path,
    columns: Sequence[str],
    methods: Sequence[str],
    claimed: float | None,
    planned: int | None,
    better: Literal["higher", "lower"],
) -> int:
    """`columns` are those of the method, the seed and the score; `methods` the baseline and candidate."""
    baseline, candidate = methods = list(map(_plain, methods))
    if baseline == candidate:
        raise InputError(f"the baseline and the candidate are both {baseline!r}")
    scores = _paired(path, list(_lines(path, columns)), methods)
    found = verdict(scores[baseline].values(), scores[candidate].values(), claimed, planned, better)
    if found.verdict in FAILED_STATES:
        lost = (
            f"{m}, seed {seed}"
            for m in methods
            for seed, x in scores[m].items()
            if x is None or not math.isfinite(x)
        )
        found = replace(found, detail=f"no finite score for {_some(list(lost), '; ')}")
    question = f"Does {candidate} beat {baseline} in {columns[2]}, where {better} is better?"
    console = make_console()
    width = min(WIDTH, console.width)
    console.print(f"{question}\n{in_words(found, claimed)}", width=width)
    if found.verdict == "inconclusive" and planned is None:
        advice = (
            "If the number of seeds was fixed before you saw a score, --planned gives a narrower interval."
        )
        console.print(advice, width=width)
    return 0


def _lines(path: Path, columns: Sequence[str]) -> Iterator[Line]:
    """Yield the rows below the first one that names all the columns."""
    wanted = [_plain(name).casefold() for name in columns]

    def is_header(cells: list[str]) -> bool:
        return set(wanted) <= {_plain(cell).casefold() for cell in cells}

    text = sniff(path, read_lines(path), is_header)
    sample = text.sample()
    header = next((row for row in sample if is_header(row.cells)), None)
    if header is None:
        widest = max((row.cells for row in sample), key=len, default=[])
        present = {_plain(cell).casefold() for cell in widest}
        missing = next(name for name in columns if _plain(name).casefold() not in present)
        raise InputError(
            f"{path} has no column {missing!r}. --method, --seed and --score choose among: {_some(widest)}"
        )
    names = [_plain(cell).casefold() for cell in header.cells]
    if twice := [name for name in wanted if names.count(name) > 1]:
        raise InputError(f"{path}: two columns are named {twice[0]!r}")
    state = next((i for i, name in enumerate(names) if name in ("state", "status")), None)
    for line, cells in text.rows():
        if line <= header.line:
            continue
        if any(cells[len(names) :]):
            raise InputError(f"{path}, line {line} has more cells than the header's {len(names)}")
        cells = list(map(_plain, cells)) + [""] * (len(names) - len(cells))
        method, seed, score = (cells[names.index(name)] for name in wanted)
        # A spreadsheet writes seed 1 as 1.0 once the column has a gap.
        seed = re.sub(r"^0*(\d+)([.,]0*)?$", r"\1", seed)
        yield Line(line, method, seed, score, "" if state is None else cells[state].casefold())


def _paired(path: Path, lines: list[Line], methods: Sequence[str]) -> dict[str, dict[str, float | None]]:
    """Each method's scores by seed, in one order."""
    found: dict[str, dict[str, Line]] = {method: {} for method in methods}
    for line in (line for line in lines if line.method in found):
        where = f"{path}, line {line.number}: {line.method}"
        if not line.seed:
            raise InputError(f"{where} has no seed")
        elif line.state in UNFINISHED_STATES:
            raise InputError(f"{where} is still {line.state} for seed {line.seed}")
        elif (first := found[line.method].setdefault(line.seed, line)) is not line:
            raise InputError(f"{where} has seed {line.seed} again, after line {first.number}")
    for method, other in (methods, methods[::-1]):
        if not found[method]:
            choices = list(dict.fromkeys(line.method for line in lines if line.method))
            raise InputError(f"{path} has no method {method!r}. The methods: {_some(choices)}")
        if missing := [seed for seed in found[other] if seed not in found[method]]:
            raise InputError(f"{path}: {method} lacks seed {_some(missing)}, which {other} has")
    used = [line for by_seed in found.values() for line in by_seed.values()]
    scores = dict(zip(used, _numbers(path, used), strict=True))
    return {method: {seed: scores[found[method][seed]] for seed in found[methods[0]]} for method in methods}


def _numbers(path: Path, lines: list[Line]) -> Iterator[float | None]:
    """None for a seed that failed. Scores that have only one reading show what a comma means."""
    texts = {line: line.score for line in lines if line.score.casefold() not in _NO_SCORE}
    percent, column = all(text.endswith("%") for text in texts.values()), "\n".join(texts.values())
    if re.search(r"\d,\d{3}\.\d", column):
        thousands, point = ",", "."
    elif re.search(r"\d\.\d{3},\d", column):
        thousands, point = ".", ","
    else:
        decimal = any("," in text and not _THOUSANDS.fullmatch(text) for text in texts.values())
        thousands, point = "", "," if decimal and "." not in column else "."
    for line in lines:
        if line not in texts or line.state in FAILED_STATES:
            yield None
            continue
        text = (line.score.removesuffix("%") if percent else line.score).replace("−", "-")
        try:
            yield float(re.sub(rf"(?<=\d)[ {thousands}](?=\d{{3}}(?!\d))", "", text).replace(point, "."))
        except ValueError:
            raise InputError(
                f"{path}, line {line.number}: the score {line.score!r} is not a plain number, such as 1234.5"
            ) from None


def _plain(text: str) -> str:
    """Spelt one way, whichever accents and spaces the file's program chose."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def _some(names: Sequence[str], between: str = ", ") -> str:
    more = len(names) - MAX_LISTED
    return between.join(names[:MAX_LISTED]) + f" and {more:,} more" * (more > 0) or "none"
