"""The `ebmlab clean` command."""

from argparse import ArgumentParser, Namespace

from ebmlab.cli.arguments import add_run_filters

HELP = "list the runs that no study uses, with their size"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--delete", action="store_true", help="delete them, for good")
    add_run_filters(parser)


def run(given: Namespace) -> int:
    from ebmlab.store.cleaning import clean

    return clean(given.words, given.delete)
