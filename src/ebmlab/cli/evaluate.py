"""Define the `ebmlab evaluate` command."""

from argparse import ArgumentParser, Namespace

from ebmlab.cli.arguments import add_run_folder

HELP = "score a finished run again, more thoroughly"


def add_arguments(parser: ArgumentParser) -> None:
    add_run_folder(parser)
    parser.add_argument("overrides", nargs="*", metavar="evaluation.key=value")


def run(given: Namespace) -> int:
    from ebmlab.inference.evaluate import evaluate

    return evaluate(given.run, given.overrides)
