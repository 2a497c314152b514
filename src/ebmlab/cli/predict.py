"""Define the `ebmlab predict` command."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ebmlab.cli.arguments import add_pixel_range, add_run_folder

HELP = "write a run's labels or energies for new rows or images"


def add_arguments(parser: ArgumentParser) -> None:
    add_run_folder(parser)
    parser.add_argument("input", type=Path, help="a table, an image, a folder of images, or an array file")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as device=cpu")
    parser.add_argument("-o", "--output", type=Path, help="a CSV file (default: standard output)")
    parser.add_argument("--scores", action="store_true", help="write probabilities or classes' energies")
    add_pixel_range(parser)
    parser.add_argument(
        "--frames", choices=["first", "all"], help="which frames of a multi-frame file to read"
    )
    parser.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="a CSV file's decimal mark")


def run(given: Namespace) -> int:
    from ebmlab.inference.predict import predict

    reading = {"pixel_range": given.pixel_range, "frames": given.frames, "decimal": given.decimal}
    return predict(given.run, given.input, given.overrides, given.output, given.scores, **reading)
