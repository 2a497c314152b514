"""Define the `ebmlab fetch` command."""

from argparse import ArgumentParser, Namespace

from ebmlab.cli.arguments import add_overrides

HELP = "get a study's data and weights, for nodes with no network"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("study", help="such as table1")
    add_overrides(parser)


def run(given: Namespace) -> int:
    from ebmlab.studies.fetch import fetch

    return fetch(given.study, given.overrides, given.config_dir)
