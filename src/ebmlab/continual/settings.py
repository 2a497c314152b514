"""The range check that this package's constructors share."""

from math import isfinite

from ebmlab.errors import InputError


def require_positive(**settings: float) -> None:
    for name, value in settings.items():
        if not (isfinite(value) and value > 0):
            raise InputError(f"{name} must be positive, not {value}")
