"""Read a text file."""

from pathlib import Path

from ebmlab.errors import InputError
from ebmlab.files.limits import MAX_LINES, check_file


def read_lines(path: Path) -> list[str]:
    """Return the lines of a UTF-8 file without their line ends. The file may also be a pipe."""
    if not path.is_fifo():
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
