"""Make a table's headings name their metric and its unit, whatever the study calls its columns."""

import re
from typing import NamedTuple

from ebmlab.reports.results import Results
from ebmlab.reports.words import words
from ebmlab.store.manifests import Claim
from ebmlab.store.records import Metric


class Heading(NamedTuple):
    """A heading has a column's own title, and its metric's name and unit unless the title gives them."""

    title: str
    metric: str

    def text(self, separator: str = ": ") -> str:
        """Put the heading on one line, as in "yeast: Accuracy (%)"."""
        return f"{self.title}{separator}{self.metric}" if self.metric else self.title


def unit_of(results: Results, column: str) -> str:
    """Return the unit of a column's metric, or "" if it declares none."""
    return results.manifest.metrics.get(results.columns[column].metric, Metric()).unit


def column_heading(results: Results, column: str, title: str | None = None) -> Heading:
    """Complete a column's heading, or another `title` for that column, with its metric and unit."""
    key = results.columns[column].metric
    title = results.columns[column].heading if title is None else title
    if not key:  # A column whose data is missing does not know its default metric.
        return Heading(title, "")
    unit = unit_of(results, column)
    name = words(key, results)
    # "Buffer FID" names the metric "FID (digits, buffer)" well enough.
    if _mentions(title, key) or _mentions(title, name.partition(" (")[0]):
        return Heading(_with_unit(title, unit), "")
    return Heading(title, _with_unit(name, unit))


def contrast_heading(results: Results, column: str) -> str:
    """Return the heading of a column's contrasts, which says so if no direction is better."""
    text = column_heading(results, column).text()
    return text if results.direction(column) else f"{text} (difference)"


def claim_name(results: Results, claim: Claim, title: str | None = None) -> str:
    """Name a claim, as in "A beats B: yeast, Accuracy (%)"."""
    return f"{claim.row} beats {claim.baseline}: {column_heading(results, claim.column, title).text(', ')}"


def _with_unit(text: str, unit: str) -> str:
    if not unit or _mentions(text, unit) or text.endswith(f"({unit})"):
        return text
    return f"{text} ({unit})"


def _mentions(text: str, phrase: str) -> bool:
    """Tell whether the text has every word of the phrase, in any order or case."""
    wanted = _word_set(phrase)
    return bool(wanted) and wanted <= _word_set(text)


def _word_set(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+|%", text.casefold()))
