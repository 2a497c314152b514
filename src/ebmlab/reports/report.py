"""Writing and printing a study's report."""

from pathlib import Path

from ebmlab.atomic import write_text
from ebmlab.console import make_console
from ebmlab.errors import InputError
from ebmlab.records.manifest import Manifest, latest_manifests
from ebmlab.reports import markup, spreadsheets, tables
from ebmlab.reports.figures import draw_figures
from ebmlab.reports.results import Results


def report(manifest: Manifest, runs_dir: Path) -> None:
    results, folder = Results(manifest, runs_dir), runs_dir / "reports"
    shown = [table for table in (tables.results_table(results), tables.verdict_table(results)) if table.rows]
    content = (results.title, shown, tables.notes(results))
    console = make_console()
    markup.print_report(console, *content)

    figures = draw_figures(results, folder)
    files = {
        f"{manifest.name}.md": markup.markdown(*content, figures),
        f"{manifest.name}.tex": markup.latex(*content),
        f"{manifest.name}.csv": spreadsheets.summary_csv(results),
        f"{manifest.name}-seeds.csv": spreadsheets.seeds_csv(results),
    }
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
