"""Print each row's mean over the columns of a study that share a metric, such as its AUROC on nine tables.

    python -m scripts.mean_over_columns runs/studies/tabular-standard.json --baseline "Nearest neighbours"

A gain over the baseline has a 95% interval. It covers the seeds, and also the sampling of test rows if the
runs' folders have each row's score. The columns must have separate test rows. It does not cover other tables.
"""

import argparse
from pathlib import Path

import numpy as np

from ebmlab.reports.results import Results
from ebmlab.reports.statistics import Effect
from ebmlab.store.manifests import Contrasts, Manifest


def seed_means(results: Results, row: str, columns: list[str]) -> np.ndarray:
    """Return each seed's mean over the columns. All of its runs must have finished."""
    values = [[run.value for run in results.cells[row, column]] for column in columns]
    if any(not cell or None in cell for cell in values):
        raise SystemExit(f"error: the row {row!r} has runs without a result")
    return np.mean(np.array(values), 0)


def mean_gain(results: Results, row: str, baseline: str, columns: list[str]) -> Effect:
    """Return the mean of a row's gains over the baseline in these columns."""
    results.study.contrasts = Contrasts(row=baseline, columns=columns)
    effects = [contrast.effect for contrast in results.contrasts() if contrast.row == row and contrast.effect]
    if len(effects) < len(columns):
        raise SystemExit(f"error: {row!r} cannot be paired with {baseline!r} in every column")
    gains = seed_means(results, row, columns) - seed_means(results, baseline, columns)
    return Effect(
        mean=results.direction(columns[0]) * float(gains.mean()),
        seeds=len(gains),
        seed_variance=float(gains.var(ddof=1)),
        row_variance=sum(effect.row_variance for effect in effects) / len(columns) ** 2,
        rows=sum(effect.rows for effect in effects),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--baseline", required=True, help="the row that the others are compared with")
    given = parser.parse_args()
    results = Results(Manifest.read(given.manifest), given.manifest.resolve().parents[1])
    for metric in dict.fromkeys(column.metric for column in results.study.columns):
        columns = [column.name for column in results.study.columns if column.metric == metric]
        print(f"{metric}, over {len(columns)} columns")
        for row in results.study.rows:
            line = f"  {row.name}: {seed_means(results, row.name, columns).mean():.2f}"
            if row.name != given.baseline and results.direction(columns[0]):
                gain = mean_gain(results, row.name, given.baseline, columns)
                low, high = gain.fixed_interval()
                covered = "seeds and test rows" if gain.rows else "seeds only"
                line += f", a gain of {gain.mean:+.2f} [{low:+.2f}, {high:+.2f}] over {covered}"
            print(line)


if __name__ == "__main__":
    main()
