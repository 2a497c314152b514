"""The `ebmlab report` command."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

HELP = "rebuild the studies' tables and figures from their records"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs_dirs", nargs="*", default=[Path("runs")], type=Path, metavar="runs_dir")
    parser.add_argument(
        "--metric",
        action="append",
        default=[],
        help="for sweeps to show, in place of the main one; repeatable",
    )


def run(given: Namespace) -> int:
    from ebmlab.reports.report import report_all

    return report_all(*given.runs_dirs, metrics=[name for text in given.metric for name in text.split(",")])
