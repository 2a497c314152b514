"""Write CSV text that a spreadsheet opens without running any cell as a formula."""

import csv
import io
from collections.abc import Iterable


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Return the rows as CSV text, in which every string stays text."""
    text = io.StringIO()
    inert = ([_inert(value) if isinstance(value, str) else value for value in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(inert)
    return text.getvalue()


def _inert(text: str) -> str:
    """Keep a spreadsheet from reading a name as a formula, or a part of it as the next line."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")  # csv quotes only its own line end
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
