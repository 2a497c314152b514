"""Write and print the reports of a runs folder."""

import gc
import os
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ebmlab.errors import InputError
from ebmlab.files.atomic import write_text
from ebmlab.reports.console import make_console
from ebmlab.reports.figure_effects import EffectsFigure
from ebmlab.reports.figures import Picture, cached_pictures, pictures
from ebmlab.reports.formats import files, print_report
from ebmlab.reports.page import Section, page
from ebmlab.reports.results import Results
from ebmlab.reports.sweeps import SweepContent, find_sweeps
from ebmlab.reports.tables import Content
from ebmlab.store.archive import Archive, joined_manifests
from ebmlab.store.manifests import Manifest

# The newest sweeps are the ones that are kept.
MAX_SWEEPS = 100
MAX_DRAWN_SWEEPS = 4
MAX_WARNINGS = 50


@dataclass(frozen=True)
class SweepReport:
    """A sweep's report holds one of its tables, as it was written.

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
        for found in writer.reports():
            writer.write(found, asked_for=found.manifest is manifest)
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
        chosen = {sweep.manifest.name for sweep in writer.sweeps if sweep.run_ids & wanted}
        if not chosen:
            return []
        reports = []
        for found in writer.reports(exempt=chosen):
            name = found.manifest.name
            if name in chosen:
                images = writer.write(found, asked_for=True)
                figures = {path.stem.removeprefix(f"{name}-"): path for path in images}
                reports.append(SweepReport(found.manifest, found.content, figures))
            else:
                writer.keep(found)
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
        for found in writer.reports():
            writer.write(found, asked_for=True)
        writer.write_page()
    return 0


def _report_command(folders: Sequence[Path], metrics: Sequence[str] = ()) -> str:
    return shlex.join(["ebmlab", "report", *map(str, folders), *(f"--metric={name}" for name in metrics)])


@dataclass(frozen=True)
class _Report:
    """A report holds a study or a sweep, and its files' folder. It is drawn only if it `has_figures`."""

    content: Content
    folder: Path
    has_figures: bool = True

    @property
    def manifest(self) -> Manifest:
        return self.content.results.manifest


class _Writer:
    """Write reports into a runs folder one by one, and then the page that shows them all."""

    def __init__(
        self, archive: Archive, studies: Sequence[Manifest], command: str, metrics: Sequence[str] = ()
    ) -> None:
        """Find the sweeps. The `studies` come oldest first, and `command` makes the whole report again."""
        self.sweeps = find_sweeps(archive, studies, metrics)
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
        if len(self.sweeps) > MAX_SWEEPS:
            self._problems.insert(
                0, f"only the newest {MAX_SWEEPS} of {len(self.sweeps):,} tables of sweeps are written"
            )

    def reports(self, exempt: Collection[str] = ()) -> Iterator[_Report]:
        """Yield the reports in the page's order. The sweeps named in `exempt` ignore the limits."""
        for study in self._studies:
            # A study's latest budget gets the plain file names, and each earlier one a subfolder.
            folder = self._root if study is self._latest[study.name] else self._root / study.budget
            yield _Report(Content(Results(study, self._archive)), folder)
        for position, sweep in enumerate(self.sweeps):
            in_full = position < MAX_DRAWN_SWEEPS or sweep.manifest.name in exempt
            if in_full or position < MAX_SWEEPS:
                yield _Report(sweep.content(in_full), self._root, has_figures=in_full)

    def write(self, found: _Report, asked_for: bool) -> list[Path]:
        """Write a report's files, and return its PNG files. If `asked_for`, it is printed and drawn anew."""
        if asked_for:
            print_report(self._console, found.content)
        figures = pictures(found.content.results, found.folder, reuse=not asked_for)
        self._problems += figures.problems
        effects = EffectsFigure(found.content, found.folder)
        if found.has_figures:
            effects.update()
        captions = {picture.file: picture.caption for picture in figures.drawn}
        texts = files(found.content, captions)
        for name, text in texts.items():
            write_text(found.folder / name, text)

        images = [found.folder / name for name in captions]
        if effects.files():
            images.append(effects.png)
        if found.manifest is self._latest.get(found.manifest.name):
            # These files were in the budget's subfolder while another budget was the latest.
            image_names = [path.with_suffix(suffix).name for path in images for suffix in (".png", ".pdf")]
            for name in [*texts, *image_names]:
                (self._root / found.manifest.budget / name).unlink(missing_ok=True)
        self._add_section(found, [*(found.folder / name for name in texts), *effects.files()], figures.drawn)
        return images

    def keep(self, found: _Report) -> None:
        """Put a report on the page with the files that it already has, but without outdated figures."""
        figures = cached_pictures(found.content.results, found.folder)
        paths = [found.folder / name for name in files(found.content, {})]
        paths += EffectsFigure(found.content, found.folder).files()
        self._add_section(found, [path for path in paths if path.exists()], figures.drawn if figures else [])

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

    def _add_section(self, found: _Report, paths: list[Path], drawn: list[Picture]) -> None:
        content = found.content
        self._sections.append(
            Section(
                content=content,
                folder=found.folder,
                files=[path.relative_to(self._root).as_posix() for path in paths],
                pictures=drawn,
                command=found.manifest.command or self._command,
                is_study=found.manifest.name in self._latest,
                choice=content.choice if isinstance(content, SweepContent) else None,
            )
        )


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
