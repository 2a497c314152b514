"""A manifest for each table of runs that are in no study, made from the keys that vary."""

import hashlib
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain
from typing import Any

from ebmlab.manifests import Cell, Manifest, Study
from ebmlab.records import Metric, curve_names
from ebmlab.reports.archive import Archive
from ebmlab.reports.grouping import Entry, Rows, Settings, sweep_tables
from ebmlab.reports.labels import Labels

DRAWN_ROWS, DRAWN_CURVES = 8, 4


def sweep_manifests(archive: Archive, studies: Sequence[Manifest]) -> list[Manifest]:
    """Newest first."""
    # Older records do not declare their metrics, but a study of the same experiment does.
    known = {name: metric for study in studies for name, metric in study.metrics.items()}
    tables = sweep_tables(archive, studies)
    manifests = [_manifest(key, _with_neighbours(rows), known, archive) for key, rows in tables.items()]
    manifests.sort(key=lambda manifest: (manifest.created, manifest.name))
    titles: Counter[tuple[str, str]] = Counter()
    for manifest in manifests:
        titles[title := (manifest.study.title, manifest.budget)] += 1
        if titles[title] > 1:
            manifest.study.title += f", table {titles[title]}"
            manifest.study.notes.append(
                "Its data or its scoring differs from that of the tables with this name."
            )
    return manifests[::-1]


def _with_neighbours(rows: Rows) -> Rows:
    """The sweep's own rows, and a study's that are one setting away: its baseline was perhaps run there."""
    own = [row for row, entries in rows.items() if not all(entry.in_study for entry in entries)]
    if len(own) == len(rows):
        return rows
    shared = frozenset.intersection(*rows)
    # Another class brings its own arguments, and counts as one change.
    names = {key.removesuffix("._target_") for row in rows for key, _ in row - shared}

    def but_one(row: Settings) -> Iterator[Hashable]:
        varying = row - shared
        for name in names:
            yield name, frozenset(item for item in varying if not f"{item[0]}.".startswith(f"{name}."))

    near = {rest for row in own for rest in but_one(row)}
    return {row: entries for row, entries in rows.items() if not near.isdisjoint(but_one(row))}


def _manifest(key: Hashable, rows: Rows, known: dict[str, Metric], archive: Archive) -> Manifest:
    labels = Labels(list(rows))
    entries = [entry for row in labels.names for entry in rows[row]]
    scored = [entry.evaluation for entry in entries if entry.evaluation]
    declared = known | dict(chain.from_iterable(evaluation.declared.items() for evaluation in scored))
    columns = dict.fromkeys(chain.from_iterable(evaluation.metrics for evaluation in scored)) or ["result"]
    metrics = {name: declared.get(name, Metric()) for name in columns}

    config, data = entries[0].record.config, entries[0].record.data["name"]
    experiment, extractor = (
        (config.get("experiment") or {}).get("name"),
        dict(next(iter(rows))).get("evaluation.extractor"),
    )
    subject = f"{experiment} on {data}" + (f", extractor {extractor}" if extractor else "")
    notes = labels.notes()
    if shared := len({entry.record.id for entry in entries if entry.in_study}):
        notes.append(f"Runs that a study has too: {shared:,}.")
    study = Study.model_validate(
        {
            "title": f"Sweep of {subject}" if len(rows) > 1 else f"Runs of {subject}",
            "seeds": {},
            "rows": [{"name": name} for name in labels.names.values()],
            "columns": [
                {"name": name, "metric": name, "label": f"{name} ({metric.unit})" if metric.unit else ""}
                for name, metric in metrics.items()
            ],
            "contrasts": _contrasts(rows, labels, metrics),
            "figures": list(_figures({name: rows[row] for row, name in labels.names.items()}, archive)),
            "notes": notes,
        }
    )
    readable = re.sub(r"[^A-Za-z0-9]+", "_", f"{experiment} {config.get('budget')} {data}")[:60].strip("_")
    return Manifest(
        name=f"sweep-{readable}-{hashlib.sha256(repr(key).encode()).hexdigest()[:8]}",
        budget=str(config.get("budget")),
        command="",
        created=max(entry.record.provenance.started for entry in entries),
        study=study,
        metrics=metrics,
        cells=[cell for row, name in labels.names.items() for cell in _cells(name, rows[row], list(metrics))],
    )


def _cells(row: str, entries: list[Entry], metrics: list[str]) -> Iterator[Cell]:
    entries = sorted(entries, key=lambda entry: entry.reference.seed)
    for metric in metrics:
        runs = [e.reference for e in entries if not e.evaluation or metric in e.evaluation.metrics]
        yield Cell(row=row, column=metric, runs=runs)


def _contrasts(rows: Rows, labels: Labels, metrics: dict[str, Metric]) -> dict[str, Any] | None:
    """Against the plainest of the rows that have two finished seeds."""
    usable = [row for row in labels.names if sum(bool(entry.evaluation) for entry in rows[row]) > 1]
    if len(usable) < 2:
        return None
    directed = any(metric.better for metric in metrics.values())
    return {"row": labels.names[labels.plainest(usable)], "columns": [] if directed else list(metrics)}


def _figures(rows: dict[str, list[Entry]], archive: Archive) -> Iterator[dict[str, Any]]:
    chosen = list(rows)[:DRAWN_ROWS]
    which = f", first {DRAWN_ROWS} rows" * (len(rows) > DRAWN_ROWS)
    firsts = [rows[name][0] for name in chosen]
    logged = dict.fromkeys(
        name for e in firsts for name in curve_names(archive.find(e.reference).folder.curves)
    )
    if curves := list(logged)[:DRAWN_CURVES]:
        yield {
            "kind": "curves",
            "name": "curves",
            "title": f"Training{which}",
            "rows": chosen,
            "curves": curves,
        }
    if images := [name for entry in firsts if entry.evaluation for name in entry.evaluation.image_columns]:
        yield {
            "kind": "images",
            "name": "images",
            "title": images[0] + which,
            "rows": chosen,
            "image": images[0],
        }
