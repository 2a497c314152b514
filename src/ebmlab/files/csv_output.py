"""Write CSV text that a spreadsheet opens without running any cell as a formula."""

import csv
import io
from collections.abc import Iterable

from ebmlab.files.tables.numbers import is_number

FORMULA_STARTS = ("=", "+", "-", "@")
_WITHOUT_CURRENCY = str.maketrans("", "", "$€£¥")


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Return the rows as CSV text. A string that a spreadsheet would run gets an apostrophe before it."""
    text = io.StringIO()
    protected = ([_protected(value) if isinstance(value, str) else value for value in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(protected)
    return text.getvalue()


def _protected(text: str) -> str:
    """Keep a spreadsheet from reading text as a formula, or a part of it as the next line."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")  # the csv module quotes only its own line end
    return f"'{text}" if _is_formula(text.strip()) else text


def _is_formula(text: str) -> bool:
    """Tell whether a spreadsheet would run this text. It does not run a signed number or a lone sign."""
    if not text.startswith(FORMULA_STARTS) or text in ("+", "-"):
        return False
    return not is_number(text.translate(_WITHOUT_CURRENCY).rstrip())
