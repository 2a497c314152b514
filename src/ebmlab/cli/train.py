"""Define the `ebmlab train` command."""

from argparse import ArgumentParser, Namespace

from ebmlab.cli.arguments import add_overrides
from ebmlab.errors import InputError

HELP = "train one run, or a sweep with -m"
INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over key=a,b,c")
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"], help="show the config, and stop")
    parser.add_argument("--resolve", action="store_true", help="with --cfg: resolve interpolations")
    parser.add_argument("-p", "--package", help="with --cfg: show only this package")
    parser.add_argument(
        "-i", "--info", nargs="?", const="all", choices=INFO_TOPICS, help="show Hydra's information, and stop"
    )
    add_overrides(parser)


def run(given: Namespace) -> int:
    from ebmlab.launch.showing import show_config, show_info
    from ebmlab.launch.sweeps import train

    if given.info:
        return show_info(given.overrides, given.config_dir, given.info)
    if given.cfg:
        return show_config(given.overrides, given.config_dir, given.cfg, given.package, given.resolve)
    if given.resolve or given.package:
        raise InputError("--resolve and --package go with --cfg")
    return train(given.overrides, given.multirun, given.config_dir)
