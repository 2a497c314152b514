"""Choose the figures of a sweep: its metric against a setting, each setting's model, and training curves."""

from collections.abc import Iterator, Sequence
from typing import Any

from ebmlab.reports.sweep_labels import Labels
from ebmlab.reports.sweep_rows import SweepRun
from ebmlab.store.archive import Archive
from ebmlab.store.records import curve_names

MAX_MODELS = 12
MAX_LINES = 8
MAX_CURVES = 4
_FIRST_CURVES = ("loss", "diversity", "gradient_ratio")

FigureFields = dict[str, Any]  # a figure as a study's YAML would declare it


def sweep_figures(
    rows: dict[str, list[SweepRun]],
    labels: Labels,
    metrics: Sequence[str],
    important: Sequence[str],
    archive: Archive,
) -> Iterator[FigureFields]:
    """Yield the figures of one table.

    Args:
        rows: The runs of each row, under the row's name.
        labels: The names of the rows.
        metrics: The columns to plot.
        important: The rows to draw even if there is no room for all, such as the baseline and the best.
        archive: The runs' folders.
    """
    if against := labels.plotted_setting():
        lines = dict(list(labels.lines(against).items())[:MAX_LINES])
        yield {"kind": "setting", "name": "metric", "against": against, "lines": lines, "columns": metrics}
    yield from _models(rows, _chosen(list(rows), important, MAX_MODELS), archive)
    yield from _curves(rows, _chosen(list(rows), important, MAX_LINES), archive)


def _chosen(names: list[str], important: Sequence[str], limit: int) -> list[str]:
    """Return the important rows and as many of the first as fit, in the table's order."""
    kept = list(dict.fromkeys([*important, *names]))[:limit]
    return [name for name in names if name in kept]


def _figure(kind: str, name: str, title: str, chosen: list[str], total: int) -> FigureFields:
    if len(chosen) < total:
        title += f", for {len(chosen)} of {total:,} rows"
    return {"kind": kind, "name": name, "title": title, "rows": chosen}


def _models(rows: dict[str, list[SweepRun]], chosen: list[str], archive: Archive) -> Iterator[FigureFields]:
    """Yield a figure of each setting's density or samples, if the runs stored any."""
    scored = [name for name in chosen if any(run.evaluation for run in rows[name])]
    if not scored:
        return
    run = next(run for run in rows[scored[0]] if run.evaluation)
    assert run.evaluation
    if archive.find(run.reference).folder.arrays(run.reference.evaluation, "density").exists():
        figure = _figure("fields", "densities", "The density that each setting learnt", chosen, len(rows))
        yield figure | {"field": "density", "reference": "truth", "label": "density"}
    if image := next(iter(run.evaluation.image_columns), None):
        title = f"The {image.replace('_', ' ')} of each setting"
        yield _figure("images", "images", title, chosen, len(rows)) | {"image": image}


def _curves(rows: dict[str, list[SweepRun]], chosen: list[str], archive: Archive) -> Iterator[FigureFields]:
    """Yield the accuracy curve of continual learning, if there is one, and the curves of training."""
    paths = (archive.find(rows[name][0].reference).folder.curves for name in chosen)
    logged = list(dict.fromkeys(curve for path in paths for curve in curve_names(path)))
    if "tasks_seen" in logged and "accuracy" in logged:
        figure = _figure("curves", "accuracy", "Accuracy over the tasks seen so far", chosen, len(rows))
        yield figure | {"curves": ["accuracy"], "against": "tasks_seen"}
        logged = [curve for curve in logged if curve != "tasks_seen" and not curve.startswith("accuracy")]
    # Scores on validation data say more about a setting than the parts of its loss do.
    logged.sort(key=lambda curve: (curve not in _FIRST_CURVES, "val" not in curve))
    if not logged:
        return
    # A curve that diverges would flatten the others, so such rows get a figure of their own.
    finished = [name for name in chosen if all(run.evaluation for run in rows[name])]
    others = [name for name in chosen if name not in finished]
    for name, title, drawn in (
        ("curves", "Training", finished),
        ("unscored", "Training of the rows in which a seed has no score", others),
    ):
        if drawn:
            total = len(rows) if len(chosen) < len(rows) else len(drawn)
            yield _figure("curves", name, title, drawn, total) | {"curves": logged[:MAX_CURVES]}
