"""The `ebmlab train` command."""

from argparse import ArgumentParser, Namespace

from ebmlab.cli.arguments import add_overrides

HELP = "train one run, or a sweep with -m"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over key=a,b,c")
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"], help="show the config, and stop")
    parser.add_argument("--resolve", action="store_true", help="with --cfg: resolve interpolations")
    parser.add_argument("-p", "--package", help="with --cfg: show only this package")
    parser.add_argument("-i", "--info", nargs="?", const="all", help="show Hydra's information, and stop")
    add_overrides(parser)


def run(given: Namespace) -> int:
    from ebmlab.launch.sweeps import train

    flags = [f"--{name}={value}" for name in ("cfg", "package", "info") if (value := getattr(given, name))]
    return train(given.overrides, given.multirun, given.config_dir, flags + ["--resolve"] * given.resolve)
