"""The errors that commands show as one message, without a traceback."""

import math
import warnings

__all__ = ["DivergenceError", "InputError", "MissingDataError"]

EXIT_FAILED, EXIT_BAD_INPUT, EXIT_DIVERGED, EXIT_INTERRUPTED = 1, 2, 3, 130


class InputError(ValueError):
    """A setting, argument or file is wrong. The message names the cause."""


class MissingDataError(InputError):
    """Data or weights are not at hand. The message says which files to put where."""


class DivergenceError(RuntimeError):
    """Training ran away or stopped being finite. `step` says when, if that was before it was noticed."""

    def __init__(self, *message: object, step: int | None = None) -> None:
        super().__init__(*message)
        self.step = step


def require_positive(**settings: float) -> None:
    for name, value in settings.items():
        if not 0 < value < math.inf:
            raise InputError(f"{name} must be positive, not {value}")


def plain_warnings() -> None:
    """One line for each, and only once: Python forgets what it has shown whenever a filter changes."""
    shown: set[str] = set()

    def once(message: object, *_: object, **__: object) -> str:
        line = "" if str(message) in shown else f"warning: {message}\n"
        shown.add(str(message))
        return line

    warnings.formatwarning = once
