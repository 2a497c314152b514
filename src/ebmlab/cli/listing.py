"""Define the `ebmlab list` command."""

from argparse import ArgumentParser, Namespace

from ebmlab.cli.arguments import add_config_dir, add_run_filters

HELP = "show the studies, the config options and your runs"


def add_arguments(parser: ArgumentParser) -> None:
    add_run_filters(parser)
    add_config_dir(parser)


def run(given: Namespace) -> int:
    from ebmlab.store.listing import show_list

    return show_list(given.words, given.config_dir)
