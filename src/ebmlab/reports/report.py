"""Writing and printing the reports of a runs folder."""

import gc
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ebmlab.errors import InputError
from ebmlab.files.atomic import write_text
from ebmlab.reports.console import make_console
from ebmlab.reports.figures import pictures
from ebmlab.reports.formats import files, print_report
from ebmlab.reports.page import Section, page
from ebmlab.reports.results import Results
from ebmlab.reports.sweeps import sweep_manifests
from ebmlab.reports.tables import Content
from ebmlab.store.archive import Archive, joined_manifests
from ebmlab.store.manifests import Manifest

MAX_SWEEPS, MAX_DRAWN_SWEEPS, MAX_WARNINGS = 100, 4, 50  # the newest sweeps come first


def report(manifest: Manifest, runs_dir: Path) -> None:
    """Print one study just as it was asked for. The page gets the folder's other reports too."""
    with _rare_collection():
        archive = Archive(runs_dir)
        command = shlex.join(["ebmlab", "report", str(runs_dir)])
        _write(archive, [*joined_manifests(archive), manifest], command, only=manifest)


def report_all(runs_dir: Path, *others: Path, metrics: Sequence[str] = ()) -> int:
    """Report on the runs of all these folders together, in the first. The sweeps show the `metrics`."""
    for folder in (runs_dir, *others):
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder, so it holds no study and no run.")
    if not os.access(runs_dir, os.W_OK):
        raise InputError(
            f"{runs_dir} cannot be written. Name a writable folder before it, even an empty one."
        )
    with _rare_collection():
        archive = Archive(runs_dir, *others)
        if not (archive.manifests or archive.by_id):
            advice = (
                archive.problems[0] if archive.problems else "`ebmlab reproduce` or `ebmlab train` makes one."
            )
            raise InputError(f"{runs_dir} holds no study and no run to report on. {advice}")
        command = shlex.join(
            ["ebmlab", "report", *map(str, (runs_dir, *others)), *(f"--metric={m}" for m in metrics)]
        )
        _write(archive, joined_manifests(archive), command, metrics=metrics)
    return 0


def _write(
    archive: Archive,
    studies: Sequence[Manifest],
    command: str,
    only: Manifest | None = None,
    metrics: Sequence[str] = (),
) -> None:
    """The studies come oldest first. Each one's last budget gets the plain file names."""
    root, console = archive.runs_dir / "reports", make_console()
    sweeps, problems = sweep_manifests(archive, studies, metrics), list(archive.problems)
    if len(sweeps) > MAX_SWEEPS:
        problems.insert(0, f"only the newest {MAX_SWEEPS} of {len(sweeps):,} tables of sweeps are written")
    for manifest in sweeps[MAX_DRAWN_SWEEPS:]:
        manifest.study.figures = []
    latest = {manifest.name: manifest for manifest in studies}
    sections = []
    studies = list({(manifest.name, manifest.budget): manifest for manifest in studies}.values())
    studies.sort(key=lambda study: (study.name, study is not latest[study.name]))
    for manifest in [*studies, *sweeps[:MAX_SWEEPS]]:
        shown = only is None or only is manifest
        content, is_study = Content(Results(manifest, archive)), manifest.name in latest
        if shown:
            print_report(console, content)
        folder = root if latest.get(manifest.name, manifest) is manifest else root / manifest.budget
        figures = pictures(content.results, folder, reuse=not shown)
        images = {picture.file: picture.caption for picture in figures.drawn}
        for name, text in (texts := files(content, images)).items():
            write_text(folder / name, text)
        if is_study and folder == root:  # it may have been the earlier budget once
            for name in [*texts, *images, *(str(Path(image).with_suffix(".pdf")) for image in images)]:
                (root / manifest.budget / name).unlink(missing_ok=True)
        paths = [(folder / name).relative_to(root).as_posix() for name in texts]
        sections.append(Section(content, folder, paths, figures.drawn, manifest.command or command, is_study))
        problems += figures.problems

    if (more := len(problems) - MAX_WARNINGS) > 0:
        problems[MAX_WARNINGS:] = [f"and {more:,} more"]
    write_text(root / "index.html", page(sections, problems))
    console.print(f"\nThe full report: {root / 'index.html'}", soft_wrap=True)
    console.print("Beside it are Markdown, LaTeX, CSV and the figures.")
    for problem in problems:
        make_console(stderr=True).print(f"warning: {problem}")


@contextmanager
def _rare_collection() -> Iterator[None]:
    """Records hold no cycles, and searching them for some again and again would double the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, 50, 50)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
