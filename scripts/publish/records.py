"""Copy a study into results/records: its manifest, its records, and the files that its report reads."""

import csv
import shlex
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ebmlab.errors import InputError
from ebmlab.files.atomic import replacing
from ebmlab.reports.figures import pictures
from ebmlab.reports.results import Results
from ebmlab.reports.tables import Content
from ebmlab.store.archive import Archive
from ebmlab.store.manifests import CurvesFigure, Manifest
from ebmlab.store.records import Record, RunFolder, Stored, write_curves
from scripts.publish.history import History

# These replace one machine's folders in a published config.
PLACEHOLDERS = {"data_dir": "<data_dir>", "runs_dir": "runs"}


def add_studies(manifest_files: Sequence[Path], root: Path) -> list[Manifest]:
    """Add all these studies to results/records, or refuse and add none.

    Runs that have no result yet are left out, so a study can be added while it is still running.
    """
    records_dir = root / "results" / "records"
    history = History(root)
    studies = [(Manifest.read(file), file.resolve().parents[1]) for file in manifest_files]
    for file, (manifest, runs_dir) in zip(manifest_files, studies, strict=True):
        if manifest.budget == "smoke" or manifest.stand_ins:
            raise InputError(
                f"{file} has smoke runs or stand-in data, which are not published. "
                "Run the study on its real data, at another budget."
            )
        for name, record in _ended_runs(manifest, runs_dir).items():
            history.require(name, record)
    _refuse_to_lose_scores(studies, records_dir)
    for manifest, runs_dir in studies:
        copy_study(manifest, runs_dir, records_dir, whole_curves=False)
    return [manifest for manifest, _ in studies]


def copy_study(manifest: Manifest, runs_dir: Path, records_dir: Path, whole_curves: bool = True) -> None:
    """Copy a study's manifest, its records, and the files that its report reads, into `records_dir`.

    Without `whole_curves`, each metrics.csv keeps only the columns that some figure draws.
    """
    runs = _ended_runs(manifest, runs_dir)
    results = Results(manifest, Archive(runs_dir))
    with _opened_files() as opened, tempfile.TemporaryDirectory() as scratch:
        Content(results)
        pictures(results, Path(scratch))
    for name, record in runs.items():
        published = RunFolder(records_dir / name)
        if not _is_published(RunFolder(runs_dir / name).record, published.record):
            published.write(record.model_copy(update={"config": record.config | PLACEHOLDERS}))
    drawn = _drawn_curves([manifest, *manifests(records_dir)])
    for path in opened:
        if not (path.is_relative_to(runs_dir) and path.is_file()):
            continue
        relative = path.relative_to(runs_dir)
        target = records_dir / relative
        if relative.parts[0] not in runs or _is_published(path, target):
            continue
        if path == RunFolder(path.parent).curves and not whole_curves:
            _copy_curves(path, target, drawn[path.parent.name])
        else:
            with replacing(target) as draft:
                shutil.copyfile(path, draft)
    words = (word for word in shlex.split(manifest.command) if word.partition("=")[0] not in PLACEHOLDERS)
    manifest.command = shlex.join(words)
    # `Manifest.write` would add a copy under versions/, but here git keeps the earlier versions.
    Stored.write(manifest, manifest.path(records_dir))
    _remove_unused(records_dir)


def manifests(records_dir: Path) -> list[Manifest]:
    """Read the manifest of every published study."""
    return [Manifest.read(path) for path in sorted(records_dir.glob("studies/*.json"))]


def _refuse_to_lose_scores(studies: Sequence[tuple[Manifest, Path]], records_dir: Path) -> None:
    """Refuse to replace a run's record with one that lacks scores which a study shows.

    Two studies can score one run differently. If they ran in different runs folders, each folder's
    record holds only its own study's scores.
    """
    shown_by = defaultdict(list)
    published = [(manifest, records_dir) for manifest in manifests(records_dir)]
    latest = {manifest.path(records_dir): (manifest, source) for manifest, source in [*published, *studies]}
    for manifest, source in latest.values():
        for run in manifest.runs():
            shown_by[run.folder].append((manifest.name, source, run.evaluation))
    incoming = {
        name: record
        for manifest, runs_dir in studies
        for name, record in _ended_runs(manifest, runs_dir).items()
    }
    for name, record in incoming.items():
        for study, source, evaluation in shown_by[name]:
            shown = RunFolder(source / name).read()
            if shown and evaluation in shown.evaluations and evaluation not in record.evaluations:
                raise InputError(
                    f"the new record of {name} lacks scores that the study {study} shows. "
                    "Run both studies in one runs folder, and add them from there."
                )


def _is_published(source: Path, published: Path) -> bool:
    """Tell whether a file is a copy of the published one, as it is when a later study reused our runs."""
    return published.exists() and published.read_bytes() == source.read_bytes()


def _drawn_curves(studies: Sequence[Manifest]) -> dict[str, set[str]]:
    """Map each run's folder to the columns of metrics.csv that the figures of any of its studies draw."""
    drawn = defaultdict(set)
    for manifest in studies:
        figures = [figure for figure in manifest.study.figures if isinstance(figure, CurvesFigure)]
        for run in manifest.runs():
            drawn[run.folder] |= {name for figure in figures for name in (figure.against, *figure.curves)}
    return drawn


def _copy_curves(source: Path, target: Path, names: set[str]) -> None:
    """Copy the named columns of a metrics.csv, and only the rows that have a value in one of them."""
    with source.open(encoding="utf-8", newline="") as file:
        rows = [{key: text for key, text in row.items() if text} for row in csv.DictReader(file)]
    kept = ({key: text for key, text in row.items() if key in {"stage", "step", *names}} for row in rows)
    write_curves(target, [row for row in kept if row.keys() - {"stage", "step"}])


def _ended_runs(manifest: Manifest, runs_dir: Path) -> dict[str, Record]:
    return {name: record for name, record in _runs(manifest, runs_dir) if record.ended}


def _runs(manifest: Manifest, runs_dir: Path) -> Iterator[tuple[str, Record]]:
    """Yield the folder's name and the record of a study's runs, its pilots, and their prerequisites."""
    names = list(dict.fromkeys(run.folder for run in manifest.runs()))
    for name in names:  # The list grows as prerequisites are found.
        if record := RunFolder(runs_dir / name).read():
            names += [need for need in record.needs.values() if need not in names]
            yield name, record


def _remove_unused(records_dir: Path) -> None:
    """Delete the published runs that no study names any more."""
    used = {name for manifest in manifests(records_dir) for name, _ in _runs(manifest, records_dir)}
    for path in records_dir.glob("*/record.json"):
        if path.parent.name not in used:
            shutil.rmtree(path.parent)


@contextmanager
def _opened_files() -> Iterator[set[Path]]:
    """Collect the files that are opened in this context.

    Watching a report being made keeps up with new kinds of figure, which a list of its inputs would not.
    """
    opened: set[Path] = set()
    watching = True

    def watch(event: str, arguments: tuple) -> None:
        if watching and event == "open" and isinstance(arguments[0], str | Path):
            opened.add(Path(arguments[0]))

    sys.addaudithook(watch)
    try:
        yield opened
    finally:
        watching = False  # An audit hook cannot be removed.
