"""Run the `ebmlab` command.

Each command has a file here with its arguments and a `run` function. That function imports what it needs
only when it is called, so that `ebmlab --help` does not wait for PyTorch.
"""

import gc
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from ebmlab.cli.parser import COMMANDS, parsers
from ebmlab.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_INTERRUPTED, InputError, plain_warnings
from ebmlab.launch.resources import limit_threads_to_the_quota

# Python would search all objects for cycles every 10 collections, which takes a fifth of the time to import
# PyTorch and Lightning. Young objects are still collected as usual, and all of them after each run.
FULL_COLLECTION_INTERVAL = 1000
NEEDS_WSL = (
    "ebmlab's commands need Linux or macOS, for their file locks and signals. "
    "On Windows, run `wsl --install`, and then install and use ebmlab inside WSL."
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code. Expected errors are shown without a traceback."""
    if sys.platform == "win32":
        print(f"error: {NEEDS_WSL}", file=sys.stderr)
        return EXIT_BAD_INPUT
    words = list(sys.argv[1:] if arguments is None else arguments)
    parser, commands = parsers()
    # Without a command first, the top-level parser prints the help, the version or an error, and exits.
    command = words[0] if words and words[0] in commands else parser.parse_args(words[:1]).command
    # Only a parser without subparsers can take a flag between two overrides.
    given = commands[command].parse_intermixed_args(words[1:])

    gc.set_threshold(*gc.get_threshold()[:2], FULL_COLLECTION_INTERVAL)
    plain_warnings()
    limit_threads_to_the_quota()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.path.append(str(Path.cwd()))  # A user's `_target_` classes are found in the working folder.
    try:
        return _dispatch(command, given)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT
    except OSError as error:  # A full disk is one example.
        print(f"error: {error}", file=sys.stderr)
        return EXIT_FAILED
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to resume.", file=sys.stderr)
        return EXIT_INTERRUPTED


def _dispatch(command: str, given: Namespace) -> int:
    """Run the command, and let its errors through."""
    return COMMANDS[command].run(given)
