"""The `ebmlab` command.

Each command has a file here with its arguments and a `run` function. That function imports what it needs
only when it is called, so that `ebmlab --help` does not wait for PyTorch.
"""

import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from ebmlab.cli.parser import COMMANDS, parsers
from ebmlab.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_INTERRUPTED, InputError, plain_warnings


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code. Expected errors are shown without a traceback."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    parser, commands = parsers()
    command = words[0] if words and words[0] in commands else parser.parse_args(words[:1]).command
    # Only a parser without subparsers can take a flag between two overrides.
    given = commands[command].parse_intermixed_args(words[1:])

    plain_warnings()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.path.append(str(Path.cwd()))  # A user's `_target_` classes are found in the working folder.
    try:
        return _dispatch(command, given)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT
    except OSError as error:  # such as a full disk
        print(f"error: {error}", file=sys.stderr)
        return EXIT_FAILED
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to resume.", file=sys.stderr)
        return EXIT_INTERRUPTED


def _dispatch(command: str, given: Namespace) -> int:
    return COMMANDS[command].run(given)
