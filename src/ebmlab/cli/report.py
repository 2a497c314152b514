"""Define the `ebmlab report` command."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

HELP = "rebuild the tables and figures of studies and sweeps from their records"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "runs_dirs",
        nargs="*",
        default=[Path("runs")],
        type=Path,
        metavar="runs_dir",
        help="the runs folders to report on together; the report goes in the first (default: runs)",
    )
    parser.add_argument(
        "--metric",
        action="append",
        default=[],
        help="a metric for sweeps to show in place of their main one; may be repeated",
    )


def run(given: Namespace) -> int:
    from ebmlab.reports.report import report_all  # It imports Matplotlib, which `--help` need not wait for.

    metrics = [name for text in given.metric for name in text.split(",")]
    return report_all(*given.runs_dirs, metrics=metrics)
