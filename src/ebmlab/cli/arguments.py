"""Define the arguments that several commands share."""

from argparse import ArgumentParser
from pathlib import Path


def add_config_dir(parser: ArgumentParser) -> None:
    parser.add_argument("-cd", "--config-dir", help="a folder with your own configs")


def add_overrides(parser: ArgumentParser) -> None:
    """Add Hydra's overrides, and the folder in which a user's options are found."""
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    add_config_dir(parser)


def add_run_folder(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, help="a run's folder")


def add_pixel_range(parser: ArgumentParser) -> None:
    parser.add_argument("--pixel-range", nargs=2, type=float, metavar=("BLACK", "WHITE"))


def add_run_filters(parser: ArgumentParser) -> None:
    parser.add_argument(
        "words", nargs="*", metavar="runs_dir | key=value", help="filters, such as energy=spen,unary"
    )
