"""The claims of all published studies in one table: whole, and shortened for the README."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from ebmlab.reports.results import NOISE, TOO_SMALL, Judgement
from ebmlab.reports.tables import Content, signed, with_interval

ORDER = ("table1", "figure2", "table2", "gfy")  # the papers' own, by how a study's name starts
MAX_CLAIMS = 4  # of one study in the README; more get a line for each baseline
HEADER = ["Study", "Claim", "Paper", "Ours [95% interval]", "Budget", "Verdict"]
PREAMBLE = """\
# Verdicts

Each claim was fixed before its runs. An effect is the difference paired by seed, and positive is better: in
percent of the baseline where it has a %, and otherwise in points of accuracy.
[The rules](../docs/reports.md#verdicts) turn its interval into a verdict. Each interval is 95% on its own,
however often seeds were added, and {tested} of the {total} claims could be tested.
A study's page has its data, commits and hardware.
[What we could not run](README.md#what-we-could-not-run) has the costs of the rest.

"""


def page(studies: Sequence[Content]) -> str:
    rows = [
        [_link(study, ""), claim, paper, ours, _budget(study), verdict]
        for study in _ordered(studies)
        for claim, paper, ours, verdict in study.verdict_table.rows
    ]
    tested = sum(judged.verdict.verdict != "not tested" for study in studies for judged in study.verdicts)
    return PREAMBLE.format(tested=tested, total=len(rows)) + _table(rows)


def summary(studies: Sequence[Content]) -> str:
    rows = []
    for study in _ordered(studies):
        groups = defaultdict(list)
        for judged in study.verdicts:
            claim = judged.claim
            column = claim.column if len(study.verdicts) <= MAX_CLAIMS else None
            groups[claim.row, claim.baseline, column].append(judged)
        for group in groups.values():
            name, paper, ours, verdict = _several(group) if group[1:] else _single(study, group[0])
            verdict += " (not yet about the paper)" * any(judged.scope for judged in group)
            rows.append([_link(study, "results/"), name, paper, ours, _budget(study), verdict])
    return _table(rows)


def _single(study: Content, judged: Judgement) -> tuple[str, str, str, str]:
    claim, verdict, unit = judged.claim, judged.verdict, "%" * judged.claim.relative
    reason = "".join(f": {reason}" for reason in (TOO_SMALL, NOISE) if verdict.detail.startswith(reason))
    return (
        f"{claim.row} beats {claim.baseline}: {study.results.columns[claim.column].heading}",
        f"{claim.by:+g}{unit}",
        with_interval(verdict.effect, verdict.low, verdict.high, unit) if verdict.seeds else "",
        f"**{verdict.verdict}**{reason}",
    )


def _several(group: Sequence[Judgement]) -> tuple[str, str, str, str]:
    first, claimed = group[0].claim, [judged.claim.by for judged in group]
    means = [judged.verdict.effect for judged in group if judged.verdict.seeds]
    words = Counter(judged.verdict.verdict for judged in group)
    return (
        f"{first.row} beats {first.baseline}: {len(group)} data sets",
        f"{min(claimed):+g} to {max(claimed):+g}",
        f"{signed(min(means))} to {signed(max(means))}" if means else "",
        ", ".join(f"{n} **{word}**" for word, n in words.most_common()),
    )


def _ordered(studies: Sequence[Content]) -> list[Content]:
    def place(study: Content) -> tuple[list[bool], str]:
        name = study.results.manifest.name
        return [not name.startswith(start) for start in ORDER], name

    return sorted(studies, key=place)


def _link(study: Content, folder: str) -> str:
    name = study.results.manifest.name
    return f"[{name}]({folder}{name}/README.md)"


def _budget(study: Content) -> str:
    seeds = len({run.reference.seed for run in study.results.runs if run.value is not None})
    plan = f" ({study.results.planned} planned)" * (study.results.planned not in (None, seeds))
    return f"`{study.results.manifest.budget}`, {seeds} seed{'s' * (seeds != 1)}{plan}"


def _table(rows: Sequence[Sequence[str]]) -> str:
    header, *lines = (f"| {' | '.join(row)} |\n" for row in (HEADER, *rows))
    return "".join([header, "|---" * len(HEADER) + "|\n", *lines])
