"""Define the `ebmlab dashboard` command."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

HELP = "publish a study's dashboard to your wandb account"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("study", help="the name of a study that has been run")
    parser.add_argument("runs_dir", nargs="?", default="runs", type=Path)
    parser.add_argument("--entity", required=True, help="your wandb team or user")
    parser.add_argument("--project", default="ebmlab")


def run(given: Namespace) -> int:
    from ebmlab.tracking.dashboard import publish

    return publish(given.study, given.runs_dir, given.entity, given.project)
