"""This module defines the `ebmlab sample` command."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ebmlab.cli.arguments import add_pixel_range, add_run_folder

HELP = "draw images, or the rows of a table, from a run"


def add_arguments(parser: ArgumentParser) -> None:
    add_run_folder(parser)
    parser.add_argument("overrides", nargs="*", metavar="evaluation.key=value")
    parser.add_argument("-o", "--output", type=Path, help="the output folder (default: RUN/samples)")
    parser.add_argument("--label", metavar="CLASS", help="the class to draw, for a run with classes")
    restoring = parser.add_mutually_exclusive_group()
    restoring.add_argument(
        "--denoise", type=Path, metavar="IMAGES", help="remove noise from these images instead"
    )
    restoring.add_argument(
        "--inpaint",
        type=Path,
        nargs=2,
        metavar=("IMAGE", "MASK"),
        help="fill in the part of the image that the mask marks",
    )
    add_pixel_range(parser)


def run(given: Namespace) -> int:
    from ebmlab.inference.sample import sample

    return sample(
        given.run, given.overrides, given.output, given.denoise, given.inpaint, given.pixel_range, given.label
    )
