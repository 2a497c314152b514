"""Copying a study into results/records: its manifest, its records, and the files that its report reads."""

import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ebmlab.atomic import replacing
from ebmlab.errors import InputError
from ebmlab.manifests import Manifest
from ebmlab.records import Record, RunFolder, Stored
from ebmlab.reports.archive import Archive
from ebmlab.reports.figures import pictures
from ebmlab.reports.results import Results
from ebmlab.reports.tables import Content

PLACES = {"data_dir": "<data_dir>", "runs_dir": "runs"}  # in place of one machine's folders


def add_study(manifest_file: Path, records_dir: Path) -> Manifest:
    """Runs that have not ended are left out, so a study can be added again as it goes on."""
    manifest, runs_dir = Manifest.read(manifest_file), manifest_file.resolve().parents[1]
    if manifest.budget == "smoke" or manifest.stand_ins:
        raise InputError(f"{manifest_file} is of smoke runs or stand-in data, which are not published")
    runs = {name: record for name, record in _runs(manifest, runs_dir) if record.ended}
    if unknown := [name for name, record in runs.items() if record.provenance.dirty is not False]:
        raise InputError(f"{unknown[0]} was not run from a clean commit, so nobody could repeat it")
    copy_study(manifest, runs_dir, records_dir)
    return manifest


def copy_study(manifest: Manifest, runs_dir: Path, records_dir: Path) -> None:
    runs = {name: record for name, record in _runs(manifest, runs_dir) if record.ended}
    results = Results(manifest, Archive(runs_dir))
    with _opened_files() as opened, tempfile.TemporaryDirectory() as scratch:
        Content(results)
        pictures(results, Path(scratch))
    for name, record in runs.items():
        RunFolder(records_dir / name).write(record.model_copy(update={"config": record.config | PLACES}))
    for path in opened:
        if path.is_relative_to(runs_dir) and path.is_file() and path.relative_to(runs_dir).parts[0] in runs:
            with replacing(records_dir / path.relative_to(runs_dir)) as draft:
                shutil.copyfile(path, draft)
    words = (word for word in shlex.split(manifest.command) if word.partition("=")[0] not in PLACES)
    manifest.command = shlex.join(words)
    Stored.write(manifest, manifest.path(records_dir))  # with no copy under versions/, which git keeps
    _remove_unused(records_dir)


def manifests(records_dir: Path) -> list[Manifest]:
    return [Manifest.read(path) for path in sorted(records_dir.glob("studies/*.json"))]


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
