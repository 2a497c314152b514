"""Copying a study into results/records: its manifest, its records, and the files that its report reads."""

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

PLACES = {"data_dir": "<data_dir>", "runs_dir": "runs"}  # in place of one machine's folders


def add_studies(manifest_files: Sequence[Path], root: Path) -> list[Manifest]:
    """Add all, or refuse and add none. Unended runs are left out, so a study can be added as it goes on."""
    records_dir, history = root / "results" / "records", History(root)
    studies = [(Manifest.read(file), file.resolve().parents[1]) for file in manifest_files]
    for file, (manifest, runs_dir) in zip(manifest_files, studies, strict=True):
        if manifest.budget == "smoke" or manifest.stand_ins:
            raise InputError(f"{file} is of smoke runs or stand-in data, which are not published")
        for name, record in _ended_runs(manifest, runs_dir).items():
            history.require(name, record)
    for manifest, runs_dir in studies:
        copy_study(manifest, runs_dir, records_dir, whole_curves=False)
    return [manifest for manifest, _ in studies]


def copy_study(manifest: Manifest, runs_dir: Path, records_dir: Path, whole_curves: bool = True) -> None:
    runs, results = _ended_runs(manifest, runs_dir), Results(manifest, Archive(runs_dir))
    with _opened_files() as opened, tempfile.TemporaryDirectory() as scratch:
        Content(results)
        pictures(results, Path(scratch))
    for name, record in runs.items():
        if not _same(RunFolder(runs_dir / name).record, RunFolder(records_dir / name).record):
            RunFolder(records_dir / name).write(record.model_copy(update={"config": record.config | PLACES}))
    drawn = _drawn_curves([manifest, *manifests(records_dir)])
    for path in opened:
        if path.is_relative_to(runs_dir) and path.is_file() and path.relative_to(runs_dir).parts[0] in runs:
            target = records_dir / path.relative_to(runs_dir)
            if _same(path, target):
                continue
            if path == RunFolder(path.parent).curves and not whole_curves:
                _copy_curves(path, target, drawn[path.parent.name])
            else:
                with replacing(target) as draft:
                    shutil.copyfile(path, draft)
    words = (word for word in shlex.split(manifest.command) if word.partition("=")[0] not in PLACES)
    manifest.command = shlex.join(words)
    Stored.write(manifest, manifest.path(records_dir))  # with no copy under versions/, which git keeps
    _remove_unused(records_dir)


def manifests(records_dir: Path) -> list[Manifest]:
    return [Manifest.read(path) for path in sorted(records_dir.glob("studies/*.json"))]


def _same(source: Path, published: Path) -> bool:
    """A published file that comes back with a later study stays as it is."""
    return published.exists() and published.read_bytes() == source.read_bytes()


def _drawn_curves(studies: Sequence[Manifest]) -> dict[str, set[str]]:
    """For each run's folder, the columns of metrics.csv that the figures of any of its studies draw."""
    drawn = defaultdict(set)
    for manifest in studies:
        figures = [figure for figure in manifest.study.figures if isinstance(figure, CurvesFigure)]
        for run in manifest.runs():
            drawn[run.folder] |= {name for figure in figures for name in (figure.against, *figure.curves)}
    return drawn


def _copy_curves(source: Path, target: Path, names: set[str]) -> None:
    with source.open(encoding="utf-8", newline="") as file:
        rows = [{key: text for key, text in row.items() if text} for row in csv.DictReader(file)]
    kept = ({key: text for key, text in row.items() if key in {"stage", "step", *names}} for row in rows)
    write_curves(target, [row for row in kept if row.keys() - {"stage", "step"}])


def _ended_runs(manifest: Manifest, runs_dir: Path) -> dict[str, Record]:
    return {name: record for name, record in _runs(manifest, runs_dir) if record.ended}


def _runs(manifest: Manifest, runs_dir: Path) -> Iterator[tuple[str, Record]]:
    """The study's runs, its pilots, and the runs that they build on."""
    names = list(dict.fromkeys(run.folder for run in manifest.runs()))
    for name in names:
        if record := RunFolder(runs_dir / name).read():
            names += [need for need in record.needs.values() if need not in names]
            yield name, record


def _remove_unused(records_dir: Path) -> None:
    used = {name for manifest in manifests(records_dir) for name, _ in _runs(manifest, records_dir)}
    for path in records_dir.glob("*/record.json"):
        if path.parent.name not in used:
            shutil.rmtree(path.parent)


@contextmanager
def _opened_files() -> Iterator[set[Path]]:
    """Watching the report, rather than listing its inputs, keeps up with new kinds of figure."""
    opened: set[Path] = set()
    watching = True

    def watch(event: str, arguments: tuple) -> None:
        if watching and event == "open" and isinstance(arguments[0], str | Path):
            opened.add(Path(arguments[0]))

    sys.addaudithook(watch)
    try:
        yield opened
    finally:
        watching = False  # a hook cannot be removed
