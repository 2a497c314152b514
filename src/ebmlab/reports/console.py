"""The terminal, set up so that names that users chose stay text."""

from rich.console import Console

PIPED_WIDTH = 170


def make_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=stderr)
    if not console.is_terminal:
        console.width = PIPED_WIDTH
    return console
