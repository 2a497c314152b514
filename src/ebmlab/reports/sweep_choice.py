"""Name the best setting of a sweep on validation data, and say how far the seeds support that choice."""

from dataclasses import dataclass
from statistics import fmean

from ebmlab.reports.results import Contrast, Results
from ebmlab.reports.rounding import with_interval


@dataclass(frozen=True)
class Choice:
    """A choice is the outcome of a sweep on validation data.

    Attributes:
        row: The name of the best row, or None if no row can be named.
        summary: A few sentences on which row is best, and whether the seeds can tell it from the baseline.
    """

    row: str | None
    summary: str


def choose(results: Results, metrics: list[str], baseline: str) -> Choice:
    """Choose the row with the best mean in the first of the `metrics` that has a better direction.

    Only rows in which every seed finished compete, as the mean of the rest would flatter a row. They are
    compared on the seeds that they share, and the baseline wins a tie.
    """
    metric = next((name for name in metrics if results.direction(name)), None)
    if metric is None:
        return Choice(
            None,
            f"No setting is named best, because it is not known whether a higher or a lower {metrics[0]} is "
            "better. `ebmlab report --metric NAME` chooses by another metric.",
        )
    scores = _competitors(results, metric)
    if not scores:
        return Choice(None, "No setting is named best, because none has finished all its seeds.")
    shared_seeds = set.intersection(*map(set, scores.values()))

    def rank(row: str) -> tuple[float, bool]:
        mean = fmean(scores[row][seed] for seed in shared_seeds or scores[row])
        return results.direction(metric) * mean, row == baseline

    best = max(scores, key=rank)
    basis = metric
    if shared_seeds and any(len(seeds) > len(shared_seeds) for seeds in scores.values()):
        basis += " on the seeds that the rows share"
    sentences = [f"The best setting on validation data is {best}, by its mean {basis}."]
    if best == baseline:
        sentences.append("It is the baseline, so this sweep found nothing better.")
    else:
        contrasts = results.contrasts()
        own = next((c for c in contrasts if (c.row, c.column) == (best, metric)), None)
        sentences.append(_against_baseline(own, baseline, sum(bool(c.interval) for c in contrasts)))
    if left_out := len(results.study.rows) - len(scores):
        sentences.append(f"Rows that lost or lack seeds, and did not compete: {left_out:,}.")
    if results.manifest.budget == "smoke":
        sentences.append("At budget=smoke, this shows only that everything runs.")
    return Choice(best, " ".join(sentences))


def _competitors(results: Results, metric: str) -> dict[str, dict[int, float]]:
    """Return the score of each seed, for the rows that may be named best."""
    scores = {}
    for row in results.study.rows:
        runs = results.cells[row.name, metric]
        if runs and all(run.value is not None for run in runs):
            scores[row.name] = {run.reference.seed: run.value for run in runs if run.value is not None}
    # One stray run must not reduce the comparison of all other rows to a single seed.
    repeated = {name: seeds for name, seeds in scores.items() if len(seeds) > 1}
    return repeated if len(repeated) > 1 else scores


def _against_baseline(contrast: Contrast | None, baseline: str, comparisons: int) -> str:
    """Say whether the best row's gain is more than noise.

    The table's intervals hold together at 95%, so the best row's holds although it was picked from many.
    """
    if not (contrast and contrast.effect and contrast.interval):
        reason = contrast.obstacle if contrast else "that takes two finished seeds of each"
        return f"There is no interval for its gain over {baseline} ({reason})."
    low, high = contrast.interval
    gain = with_interval(contrast.effect.mean, low, high)
    interval = "a 95% interval"
    if comparisons > 1:
        interval += f" that allows for {comparisons:,} comparisons"
    if low > 0:
        return f"The seeds can tell it from {baseline}: its gain is {gain}, with {interval}."
    if high < 0:
        return f"On the seeds that both finished, it is worse than {baseline}: {gain}, with {interval}."
    return f"The seeds cannot tell it from {baseline}: its gain is {gain}, with {interval}."
