"""Write the README's two tables, which put our main figures for Tables 1 and 2 beside the published ones."""

from collections.abc import Sequence

from ebmlab.reports.formats import markdown_table
from ebmlab.reports.results import Results
from ebmlab.reports.rounding import with_error
from ebmlab.reports.tables import REDUCED, Content
from ebmlab.reports.words import words
from scripts.publish.verdicts import budget_and_seeds

BASELINE = "Baseline"
_METRICS = {"fid_digits": "FID in a digit classifier's features"}


def tables(studies: Sequence[Content]) -> str:
    """Write a table for each of the studies table1 and table2-claims that is published."""
    writers = {"table1": _table1, "table2-claims": _table2}
    by_name = {study.results.manifest.name: study.results for study in studies}
    return "".join(f"\n{write(by_name[name])}\n" for name, write in writers.items() if name in by_name) + "\n"


def _table1(results: Results) -> str:
    """Give the paper and us a row each, because the two can be on different scales."""
    (claim,) = results.study.claims
    rows = (claim.baseline, claim.row)
    metric = results.columns[claim.column].metric
    our_metric = _METRICS.get(metric, words(metric, results))
    if not results.comparable(claim.column):
        our_metric += ", which is another scale"
    return markdown_table(
        ["[Table 1](results/table1/README.md): MNIST", "Metric (lower is better)", BASELINE, claim.row],
        [
            [
                "Published",
                "FID in features that the paper does not name",
                *(_published(results, row, claim.column) for row in rows),
            ],
            [_ours(results), our_metric, *(_measured(results, row, claim.column) for row in rows)],
        ],
    )


def _table2(results: Results) -> str:
    """Show the cells that have a published figure, with the published rows above ours."""
    baseline, *others = published = results.study.published.values
    columns = list(published[baseline])
    names = {baseline: BASELINE} | {row: row for row in others}
    rows = []
    for source, figure in (("Published", _published), (_ours(results), _measured)):
        for number, (row, name) in enumerate(names.items()):
            cells = (figure(results, row, column) for column in columns)
            rows.append(["" if number else source, name, *cells])
    title = f"[Table 2](results/{results.manifest.name}/README.md): final accuracy in %"
    return markdown_table([title, "Model", *(f"Boundary-{_lower_first(name)}" for name in columns)], rows)


def _lower_first(text: str) -> str:
    return text[:1].lower() + text[1:]


def _ours(results: Results) -> str:
    protocol = f"{REDUCED}: " if results.manifest.changes else ""
    return f"Ours ({protocol}{budget_and_seeds(results)})"


def _published(results: Results, row: str, column: str) -> str:
    published = results.study.published
    decimals = max(published.decimals(name) for name in published.values[row])
    return f"{published.figure(row, column)[0]:.{decimals}f}"


def _measured(results: Results, row: str, column: str) -> str:
    """Return a cell's mean, or what became of its seeds if any of them has no score."""
    summary = results.summary(row, column)
    return ", ".join(summary.remarks()) or with_error(summary.numbers[0])
