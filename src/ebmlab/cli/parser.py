"""Build the parser of the `ebmlab` command, which has a subparser for each file of this package."""

from argparse import ArgumentParser

from ebmlab import __version__
from ebmlab.cli import (
    clean,
    dashboard,
    evaluate,
    fetch,
    listing,
    plan,
    predict,
    report,
    reproduce,
    sample,
    train,
    verdict,
)

COMMANDS = {
    "train": train,
    "reproduce": reproduce,
    "plan": plan,
    "fetch": fetch,
    "evaluate": evaluate,
    "sample": sample,
    "predict": predict,
    "report": report,
    "verdict": verdict,
    "list": listing,
    "clean": clean,
    "dashboard": dashboard,
}


def parsers() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    """Return the top-level parser, and each command's own parser by its name."""
    parser = ArgumentParser(prog="ebmlab", description="Test claims about energy-based models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.HELP))
    return parser, commands.choices
