"""Refuse files and tables that are too large to hold in memory."""

from pathlib import Path

from ebmlab.errors import InputError, MissingDataError

MAX_BYTES = 256 * 2**20
MAX_LINES = 2_000_000
MAX_COLUMNS = 100_000
MAX_VALUES = 50_000_000


def check_file(path: Path) -> None:
    """Refuse a path that is missing, is not a file, or is too large."""
    if not path.exists():
        raise MissingDataError(f"There is no file {path}.")
    if not path.is_file():
        raise InputError(f"{path} is not a file.")
    size = path.stat().st_size
    if size > MAX_BYTES:
        raise InputError(f"{path} has {size:,} bytes, past the limit of {MAX_BYTES // 2**20} MiB.")


def check_shape(path: Path, rows: int, columns: int) -> None:
    """Refuse a table that would be too large once dense. Call this before allocating it."""
    if columns > MAX_COLUMNS:
        raise InputError(f"{path} needs {columns:,} columns, past the limit of {MAX_COLUMNS:,}.")
    if rows * columns > MAX_VALUES:
        raise InputError(
            f"{path} needs {rows:,} rows × {columns:,} columns, past the limit of {MAX_VALUES:,} values."
        )
