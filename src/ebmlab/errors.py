"""Define the errors that commands show as one message without a traceback, and the exit codes."""

import math
import warnings

__all__ = ["DivergenceError", "InputError", "MissingDataError"]

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_DIVERGED = 3
EXIT_INTERRUPTED = 130  # what a shell reports after Ctrl-C


class InputError(ValueError):
    """A setting, an argument or a file is wrong.

    It takes a message that names the cause, as any `ValueError` does. A command prints that message and
    exits with code 2. Raise it in your own modules to get the same treatment.
    """


class MissingDataError(InputError):
    """A data set, a file of weights or a simulator is not available.

    It takes a message that says what to install, or which files to put where.
    """


class DivergenceError(RuntimeError):
    """Training diverged: a value grew past its limit, or became infinite or NaN.

    A run that raises it is recorded as diverged, and `ebmlab train` exits with code 3.

    Args:
        *message: What diverged, as for any exception.
        step: The training step at which it happened. On a GPU, values are checked some steps later, so this
            can be earlier than the current step. None means the current step.
    """

    def __init__(self, *message: object, step: int | None = None) -> None:
        super().__init__(*message)
        self.step = step


def require_positive(**settings: float) -> None:
    """Raise an `InputError` that names the first setting that is not positive and finite."""
    for name, value in settings.items():
        if not 0 < value < math.inf:
            raise InputError(f"{name} must be positive, not {value}")


def require_non_negative(**settings: float) -> None:
    """Raise an `InputError` that names the first setting that is negative, infinite or NaN."""
    for name, value in settings.items():
        if not 0 <= value < math.inf:
            raise InputError(f"{name} must not be negative, and must be finite, but it is {value}")


def plain_warnings() -> None:
    """Print each warning as one line, and only the first time that it occurs.

    Python's own "once" filter is not enough, as Python forgets what it has shown whenever a filter changes.
    """
    shown: set[str] = set()

    def format_once(message: object, *_: object, **__: object) -> str:
        text = str(message)
        if text in shown:
            return ""
        shown.add(text)
        return f"warning: {text}\n"

    warnings.formatwarning = format_once
