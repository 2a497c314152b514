"""Define the `ebmlab clean` command."""

from argparse import ArgumentParser, Namespace

from ebmlab.cli.arguments import add_run_filters

HELP = "list each run's size and why it is kept, and delete the unused or selected ones"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--delete", action="store_true", help="delete the runs that may go, for good")
    studies = parser.add_mutually_exclusive_group()
    studies.add_argument(
        "--replaced",
        action="store_true",
        help="select the runs that a study has replaced, when the same command was run again after a change",
    )
    studies.add_argument(
        "--in-studies", action="store_true", help="let the filters select the runs of studies too"
    )
    add_run_filters(parser)


def run(given: Namespace) -> int:
    from ebmlab.store.cleaning import clean

    return clean(given.words, given.delete, given.replaced, given.in_studies)
