"""Define the `ebmlab verdict` command."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

HELP = "judge whether one method beats another, from a CSV of scores"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("scores", type=Path, help="a table with a line for each method and seed")
    parser.add_argument("--baseline", required=True, help="the method to beat")
    parser.add_argument("--candidate", required=True, help="the method that is claimed to beat it")
    parser.add_argument("--claimed", type=float, help="the size of the claimed gain, in the score's unit")
    parser.add_argument(
        "--margin", type=float, help="the size below which an effect is negligible; default: --claimed / 10"
    )
    parser.add_argument("--planned", type=int, help="the number of seeds that was fixed in advance")
    parser.add_argument(
        "--better", choices=["higher", "lower"], help="default: what the score column's name implies"
    )
    parser.add_argument(
        "--decimal", choices=[".", ","], metavar="MARK", help="where the numbers do not show it"
    )
    for name in ("method", "seed", "score"):
        parser.add_argument(
            f"--{name}", f"--{name}-column", default=name, metavar="COLUMN", help=f"default: {name}"
        )


def run(given: Namespace) -> int:
    from ebmlab.reports.scores import ScoreColumns, show_verdict

    return show_verdict(
        given.scores,
        ScoreColumns(given.method, given.seed, given.score),
        given.baseline,
        given.candidate,
        claimed=given.claimed,
        margin=given.margin,
        planned=given.planned,
        better=given.better,
        decimal=given.decimal,
    )
