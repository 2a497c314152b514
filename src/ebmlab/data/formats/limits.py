"""The size limits of data files, and opening a file within them."""

from pathlib import Path

from ebmlab.errors import InputError, MissingDataError

MAX_BYTES = 256 * 2**20
MAX_LINES = 2_000_000
MAX_COLUMNS = 100_000
MAX_VALUES = 50_000_000


def check_file(path: Path) -> None:
    if not path.exists():
        raise MissingDataError(f"There is no file {path}.")
    if not path.is_file():
        raise InputError(f"{path} is not a file.")
    if (size := path.stat().st_size) > MAX_BYTES:
        raise InputError(f"{path} has {size:,} bytes, past the limit of {MAX_BYTES // 2**20} MiB.")


def check_shape(path: Path, rows: int, columns: int) -> None:
    """Refuse a table that would be too large once dense. Call this before allocating it."""
    if columns > MAX_COLUMNS:
        raise InputError(f"{path} needs {columns:,} columns, past the limit of {MAX_COLUMNS:,}.")
    if rows * columns > MAX_VALUES:
        raise InputError(
            f"{path} needs {rows:,} rows × {columns:,} columns, past the limit of {MAX_VALUES:,} values."
        )


def read_lines(path: Path) -> list[str]:
    check_file(path)
    advice = "Save it as UTF-8 (in Excel: CSV UTF-8)."
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path} is not UTF-8 text (line {line}). {advice}") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text (it has zero bytes). {advice}")
    if not text or text.isspace():
        raise InputError(f"{path} is empty.")
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{path} is past the limit of {MAX_LINES:,} lines.")
    return text.split("\n")
