"""Gather the claims of all published studies into one table."""

from collections.abc import Sequence

from ebmlab.reports.formats import markdown_table
from ebmlab.reports.results import Results
from ebmlab.reports.tables import Content
from ebmlab.studies.catalogue import study_order

HEADER = ["Study", "Claim", "Claimed", "Effect [95% interval]", "Verdict"]
PREAMBLE = """\
# Verdicts

This page lists every claim that a published study makes, and {tested} of the {total} could be tested.
Each was fixed before its runs. A claimed size of +0 asks only for some gain, and is ours and not a paper's.

An effect is the difference paired by seed, and positive is better. An effect with a % is in percent of the
baseline. Any other is in the metric's own unit, such as points of accuracy. Each interval has 95% coverage on
its own, however often seeds were added. [These rules](../docs/reports.md#verdicts) turn it into a verdict.

A study's page has its data, commits and hardware.
[What we could not run](README.md#what-we-could-not-run) has the costs of the rest.

"""


def page(studies: Sequence[Content]) -> str:
    """Write results/verdicts.md, which names each study once, beside the first of its claims."""
    rows = []
    for study in sorted(studies, key=lambda study: study_order(study.results.manifest.name)):
        name = study.results.manifest.name
        label = f"[{name}]({name}/README.md) ({budget_and_seeds(study.results)})"
        for number, cells in enumerate(study.verdict_table.rows):
            rows.append(["" if number else label, *cells])
    tested = sum(judged.verdict.verdict != "not tested" for study in studies for judged in study.verdicts)
    return PREAMBLE.format(tested=tested, total=len(rows)) + markdown_table(HEADER, rows) + "\n"


def budget_and_seeds(results: Results) -> str:
    """Name a study's budget and its number of seeds, with the planned number if that differs."""
    seeds = results.usual_seeds
    text = f"`{results.manifest.budget}` budget, {seeds} {'seed' if seeds == 1 else 'seeds'}"
    return text if results.planned in (None, seeds) else f"{text}, {results.planned} planned"
