"""Writing and printing a study's report."""

from pathlib import Path

from ebmlab.atomic import write_text
from ebmlab.console import make_console
from ebmlab.errors import InputError
from ebmlab.records.manifest import Manifest, latest_manifests
from ebmlab.reports.content import Content
from ebmlab.reports.figures import draw_figures
from ebmlab.reports.markup import print_report
from ebmlab.reports.results import Results


def report(manifest: Manifest, runs_dir: Path) -> None:
    results, folder = Results(manifest, runs_dir), runs_dir / "reports"
    content, console = Content(results), make_console()
    print_report(console, content.title, content.tables, content.notes)

    figures = draw_figures(results, folder)
    files = content.files(figures)
    for name, text in files.items():
        write_text(folder / name, text)
    console.print(f"\nIn {folder}: {', '.join([*files, *figures])}")


def report_all(runs_dir: Path, *others: Path) -> int:
    manifests = latest_manifests(runs_dir)
    if not manifests:
        raise InputError(f"{runs_dir} holds no study. `ebmlab reproduce` makes one.")
    for manifest in manifests:
        report(manifest, runs_dir)
    return 0
