"""Gather the claims of all published studies into one table, and into a shorter one for the README."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ebmlab.reports.formats import markdown_table
from ebmlab.reports.headings import claim_name, column_heading
from ebmlab.reports.results import Judgement
from ebmlab.reports.tables import REDUCED, Content, effect_unit, signed, with_interval

ORDER = ("table1", "figure2", "table2", "gfy")  # Studies whose names start like this come first, in order.
MAX_CLAIMS = 4  # In the README, a study with more claims gets one line for each baseline.
HEADER = ["Study", "Claim", "Paper", "Ours [95% interval]", "Budget", "Verdict"]
PREAMBLE = """\
# Verdicts

Each claim was fixed before its runs. An effect is the difference paired by seed, and positive is better.
An effect with a % is in percent of the baseline. Any other is in the metric's own unit, such as points of
accuracy.
[The rules](../docs/reports.md#verdicts) turn its interval into a verdict. Each interval is 95% on its own,
however often seeds were added, and {tested} of the {total} claims could be tested.
A study's page has its data, commits and hardware.
[What we could not run](README.md#what-we-could-not-run) has the costs of the rest.

"""


class _Line(NamedTuple):
    claim: str
    paper: str
    ours: str
    verdict: str


def page(studies: Sequence[Content]) -> str:
    """Write results/verdicts.md, which has every claim with its whole verdict."""
    rows = [
        _row(study, _Line(*cells), folder="")
        for study in _ordered(studies)
        for cells in study.verdict_table.rows
    ]
    tested = sum(judged.verdict.verdict != "not tested" for study in studies for judged in study.verdicts)
    return PREAMBLE.format(tested=tested, total=len(rows)) + markdown_table(HEADER, rows) + "\n"


def summary(studies: Sequence[Content]) -> str:
    """Write the README's table, which shortens the verdicts and merges the claims of a large study."""
    rows = []
    for study in _ordered(studies):
        for group in _groups(study.verdicts):
            line = _merged_line(study, group) if len(group) > 1 else _single_line(study, group[0])
            if any(judged.scope for judged in group):
                line = line._replace(verdict=f"{line.verdict} ({REDUCED})")
            rows.append(_row(study, line, folder="results/"))
    return markdown_table(HEADER, rows) + "\n"


def _groups(verdicts: Sequence[Judgement]) -> list[list[Judgement]]:
    """Group a study's claims by the README's line that shows them."""
    if len(verdicts) <= MAX_CLAIMS:
        return [[judged] for judged in verdicts]
    by_rows = defaultdict(list)
    for judged in verdicts:
        by_rows[judged.claim.row, judged.claim.baseline].append(judged)
    return list(by_rows.values())


def _single_line(study: Content, judged: Judgement) -> _Line:
    verdict = judged.verdict
    unit = effect_unit(judged.claim)
    return _Line(
        claim=claim_name(study.results, judged.claim),
        paper=f"{judged.claim.by:+g}{unit}",
        ours=with_interval(verdict.effect, verdict.low, verdict.high, unit) if verdict.seeds else "",
        verdict=_short_verdict(judged),
    )


def _merged_line(study: Content, group: Sequence[Judgement]) -> _Line:
    """Give the range of the claims and effects of one pair of rows, and count their verdicts."""
    first = group[0].claim
    claimed = [judged.claim.by for judged in group]
    effects = [judged.verdict.effect for judged in group if judged.verdict.seeds]
    metrics = (column_heading(study.results, judged.claim.column, title="").metric for judged in group)
    subject = [f"{len(group)} data sets", *dict.fromkeys(filter(None, metrics))]
    counts = Counter(map(_short_verdict, group))
    return _Line(
        claim=f"{first.row} beats {first.baseline}: {', '.join(subject)}",
        paper=f"{min(claimed):+g} to {max(claimed):+g}",
        ours=f"{signed(min(effects))} to {signed(max(effects))}" if effects else "",
        verdict=", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()),
    )


def _short_verdict(judged: Judgement) -> str:
    word = f"**{judged.verdict.verdict}**"
    return f"{word} ({', '.join(judged.caveats)})" if judged.caveats else word


def _row(study: Content, line: _Line, folder: str) -> list[str]:
    name = study.results.manifest.name
    link = f"[{name}]({folder}{name}/README.md)"
    return [link, line.claim, line.paper, line.ours, _budget(study), line.verdict]


def _ordered(studies: Sequence[Content]) -> list[Content]:
    def rank(study: Content) -> tuple[int, str]:
        name = study.results.manifest.name
        position = next((i for i, start in enumerate(ORDER) if name.startswith(start)), len(ORDER))
        return position, name

    return sorted(studies, key=rank)


def _budget(study: Content) -> str:
    results = study.results
    seeds = len({run.reference.seed for run in results.runs if run.value is not None})
    text = f"`{results.manifest.budget}`, {seeds} {'seed' if seeds == 1 else 'seeds'}"
    return text if results.planned in (None, seeds) else f"{text} ({results.planned} planned)"
