"""Define the `ebmlab reproduce` command."""

from argparse import ArgumentParser, Namespace

from ebmlab.cli.arguments import add_overrides

HELP = "run what a study lacks, then report on it"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("study", help="such as table1")
    parser.add_argument("-j", "--jobs", type=int, help="runs at a time (default: one for each core)")
    add_overrides(parser)


def run(given: Namespace) -> int:
    from ebmlab.studies.reproduce import reproduce

    return reproduce(given.study, given.overrides, given.config_dir, given.jobs)
