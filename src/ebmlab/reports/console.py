"""Set up the terminal so that the names that users chose are printed as plain text."""

from rich.console import Console

PIPED_WIDTH = 170  # Output that goes to a file or a pipe wraps at this many characters.


def make_console(stderr: bool = False) -> Console:
    """Create a console that reads no markup or emoji codes in what it prints."""
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=stderr)
    if not console.is_terminal:
        console.width = PIPED_WIDTH
    return console
