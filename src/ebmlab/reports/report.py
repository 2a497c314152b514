"""Write and print the reports of a runs folder."""

import gc
import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ebmlab.errors import InputError
from ebmlab.files.atomic import write_text
from ebmlab.reports.console import make_console
from ebmlab.reports.figures import Picture, cached_pictures, pictures
from ebmlab.reports.formats import files, print_report
from ebmlab.reports.page import Section, page
from ebmlab.reports.results import Results
from ebmlab.reports.sweeps import sweep_manifests
from ebmlab.reports.tables import Content
from ebmlab.store.archive import Archive, joined_manifests
from ebmlab.store.manifests import Manifest

# The newest sweeps are the ones that are kept.
MAX_SWEEPS = 100
MAX_DRAWN_SWEEPS = 4
MAX_WARNINGS = 50


@dataclass(frozen=True)
class SweepReport:
    """One table of a sweep, as it was written.

    Attributes:
        manifest: The table's rows, columns and runs. It is derived from the records, and has no file.
        content: The tables and notes. `content.results` joins the manifest with its records.
        figures: The PNG file of each figure, under the figure's name, such as "metric" or "curves".
    """

    manifest: Manifest
    content: Content
    figures: dict[str, Path]


def report(manifest: Manifest, runs_dir: Path) -> None:
    """Print and write one study as it was asked for, and bring the folder's other reports up to date."""
    with _rare_garbage_collection():
        archive = Archive(runs_dir)
        writer = _Writer(archive, [*joined_manifests(archive), manifest], _report_command([runs_dir]))
        for other in writer.manifests():
            writer.write(other, asked_for=other is manifest)
        writer.write_page()


def report_sweep(runs_dir: Path, run_ids: Iterable[str]) -> list[SweepReport]:
    """Print and write the sweep tables that hold any of these runs, and refresh the page.

    The folder's other reports stay on the page, but none of their files is written or drawn again.

    Args:
        runs_dir: The runs folder.
        run_ids: The ids of the runs, as in their records.

    Returns:
        A report for each table, newest first. The list is empty, and nothing is printed or written, if no
        table holds the runs: they may have left no record, or belong to a study.
    """
    wanted = set(run_ids)
    with _rare_garbage_collection():
        archive = Archive(runs_dir)
        writer = _Writer(archive, joined_manifests(archive), _report_command([runs_dir]))
        chosen = {sweep.name for sweep in writer.sweeps if not wanted.isdisjoint(_run_ids(sweep))}
        if not chosen:
            return []
        reports = []
        for manifest in writer.manifests(always=chosen):
            if manifest.name not in chosen:
                writer.keep(manifest)
                continue
            section = writer.write(manifest, asked_for=True)
            paths = [section.folder / picture.file for picture in section.pictures]
            figures = {path.stem.removeprefix(f"{manifest.name}-"): path for path in paths}
            reports.append(SweepReport(manifest, section.content, figures))
        writer.write_page()
    return reports


def report_all(runs_dir: Path, *others: Path, metrics: Sequence[str] = ()) -> int:
    """Report on the runs of all these folders together, in the first. The sweeps show the `metrics`."""
    folders = [runs_dir, *others]
    for folder in folders:
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder, so it holds no study and no run.")
    if not os.access(runs_dir, os.W_OK):
        raise InputError(
            f"{runs_dir} cannot be written. Name a writable folder before it, even an empty one."
        )
    with _rare_garbage_collection():
        archive = Archive(*folders)
        if not (archive.manifests or archive.by_id):
            advice = (
                archive.problems[0] if archive.problems else "`ebmlab reproduce` or `ebmlab train` makes one."
            )
            raise InputError(f"{runs_dir} holds no study and no run to report on. {advice}")
        writer = _Writer(archive, joined_manifests(archive), _report_command(folders, metrics), metrics)
        for manifest in writer.manifests():
            writer.write(manifest, asked_for=True)
        writer.write_page()
    return 0


def _report_command(folders: Sequence[Path], metrics: Sequence[str] = ()) -> str:
    return shlex.join(["ebmlab", "report", *map(str, folders), *(f"--metric={name}" for name in metrics)])


def _run_ids(manifest: Manifest) -> set[str]:
    return {run.folder.rpartition("_")[2] for run in manifest.runs()}


class _Writer:
    """Writes reports into a runs folder one by one, and then the page that shows them all."""

    def __init__(
        self, archive: Archive, studies: Sequence[Manifest], command: str, metrics: Sequence[str] = ()
    ) -> None:
        """Find the sweeps. The `studies` come oldest first, and `command` makes the whole report again."""
        self.sweeps = sweep_manifests(archive, studies, metrics)
        self._archive = archive
        self._command = command
        self._root = archive.runs_dir / "reports"
        self._console = make_console()
        self._problems = list(archive.problems)
        self._sections: list[Section] = []
        self._latest = {study.name: study for study in studies}
        self._studies = sorted(
            {(study.name, study.budget): study for study in studies}.values(),
            key=lambda study: (study.name, study is not self._latest[study.name]),
        )

    def manifests(self, always: Iterable[str] = ()) -> list[Manifest]:
        """List the reports in the page's order. The sweeps named in `always` are exempt from the limits."""
        exempt = set(always)
        sweeps = []
        for position, sweep in enumerate(self.sweeps):
            if position >= MAX_DRAWN_SWEEPS and sweep.name not in exempt:
                sweep.study.figures = []
            if position < MAX_SWEEPS or sweep.name in exempt:
                sweeps.append(sweep)
        if len(sweeps) < len(self.sweeps):
            self._problems.insert(
                0, f"only the newest {MAX_SWEEPS} of {len(self.sweeps):,} tables of sweeps are written"
            )
        return [*self._studies, *sweeps]

    def write(self, manifest: Manifest, asked_for: bool) -> Section:
        """Write a report's files. One that was `asked_for` is also printed, and is always drawn anew."""
        content = Content(Results(manifest, self._archive))
        if asked_for:
            print_report(self._console, content)
        folder = self._folder(manifest)
        figures = pictures(content.results, folder, reuse=not asked_for)
        self._problems += figures.problems
        captions = {picture.file: picture.caption for picture in figures.drawn}
        texts = files(content, captions)
        for name, text in texts.items():
            write_text(folder / name, text)
        if manifest.name in self._latest and folder == self._root:
            # These files were in the budget's subfolder while another budget was the latest.
            for name in [*texts, *captions, *(Path(image).with_suffix(".pdf") for image in captions)]:
                (self._root / manifest.budget / name).unlink(missing_ok=True)
        return self._add_section(content, list(texts), figures.drawn)

    def keep(self, manifest: Manifest) -> None:
        """Put a report on the page with the files that it already has, less any outdated figures."""
        content = Content(Results(manifest, self._archive))
        folder = self._folder(manifest)
        figures = cached_pictures(content.results, folder)
        names = [name for name in files(content, {}) if (folder / name).exists()]
        self._add_section(content, names, figures.drawn if figures else [])

    def write_page(self) -> None:
        """Write index.html, and print its path and any warnings."""
        problems = self._problems[:MAX_WARNINGS]
        if len(self._problems) > MAX_WARNINGS:
            problems.append(f"and {len(self._problems) - MAX_WARNINGS:,} more")
        path = self._root / "index.html"
        write_text(path, page(self._sections, problems))
        self._console.print(f"\nThe full report: {path}", soft_wrap=True)
        self._console.print("Beside it are Markdown, LaTeX, CSV and the figures.")
        for problem in problems:
            make_console(stderr=True).print(f"warning: {problem}")

    def _folder(self, manifest: Manifest) -> Path:
        """Return the folder of a report's files. A study's earlier budgets each have a subfolder."""
        is_latest = self._latest.get(manifest.name, manifest) is manifest
        return self._root if is_latest else self._root / manifest.budget

    def _add_section(self, content: Content, names: list[str], drawn: list[Picture]) -> Section:
        manifest = content.results.manifest
        folder = self._folder(manifest)
        section = Section(
            content=content,
            folder=folder,
            files=[(folder / name).relative_to(self._root).as_posix() for name in names],
            pictures=drawn,
            command=manifest.command or self._command,
            is_study=manifest.name in self._latest,
        )
        self._sections.append(section)
        return section


@contextmanager
def _rare_garbage_collection() -> Iterator[None]:
    """Run the garbage collector less often.

    Records hold no reference cycles, and searching them for cycles would double a large report's time.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, 50, 50)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
