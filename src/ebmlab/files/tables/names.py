"""Find a table's columns by name, and tell which of them are labels."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence, Sized
from numbers import Integral
from os import PathLike
from pathlib import Path
from xml.etree import ElementTree

from ebmlab.errors import InputError
from ebmlab.files.text import read_lines

# A count of last columns, a Mulan XML file, one or more names, or None if the file itself says.
Labels = int | str | PathLike[str] | Sequence[str | int] | None

# The names that the readers give to columns that have none.
UNNAMED = re.compile(r"(column |feature )\d+|\w+\[:, \d+\]")
HOW_TO_NAME_LABELS = "Set labels to the number of last columns, a list of names, or a Mulan XML file."


def tidy(name: str) -> str:
    """Compose a name's accents and strip the space around it, so that names that look equal are equal."""
    return unicodedata.normalize("NFC", name).strip()


def unescaped(name: str) -> str:
    """Remove the backslashes that ARFF puts before quotes and percent signs."""
    return re.sub(r"""\\(['"%])""", r"\1", name)


def label_count(labels: Labels) -> int | None:
    """Return `labels` if it is a count, and None if it is any other valid value."""
    if isinstance(labels, Integral) and not isinstance(labels, bool) and int(labels) > 0:
        return int(labels)
    if labels is None or isinstance(labels, PathLike) or (isinstance(labels, Sized) and len(labels)):
        return None
    raise InputError(f"labels cannot be {labels!r}. {HOW_TO_NAME_LABELS}")


def label_columns(path: Path, names: Sequence[str], labels: Labels) -> list[int]:
    """Return the label columns. A list of names keeps its own order, and an XML file that of the table."""
    if labels is None:
        raise InputError(f"{path} does not say which columns are labels. {HOW_TO_NAME_LABELS}")
    if count := label_count(labels):
        if count >= len(names):
            raise InputError(f"{path} has {len(names)} columns: too few for {count} labels and a feature.")
        return list(range(len(names) - count, len(names)))
    columns = named_columns(path, names, label_names(labels), "labels")
    return sorted(columns) if _is_xml(labels) else columns


def label_names(labels: Labels) -> list[str]:
    """Return the names that `labels` gives, directly or through a Mulan XML file."""
    if _is_xml(labels):
        return _read_xml(Path(str(labels)).expanduser())
    return _as_names(labels)


def named_columns(path: Path, names: Sequence[str], wanted: Sequence[str], option: str) -> list[int]:
    """Return the position in `names` of each wanted name. Errors say that `option` asked for it.

    A name that no column has exactly may match one in another case.
    """
    columns = {name: column for column, name in enumerate(names)}
    occurrences = Counter(names)
    wanted = [name if name in columns else unescaped(name) for name in _as_names(wanted)]
    unclaimed = defaultdict(list)
    for name in columns.keys() - set(wanted):
        unclaimed[name.casefold()].append(name)
    for position, name in enumerate(wanted):
        if name not in columns and len(unclaimed[name.casefold()]) == 1:
            wanted[position] = unclaimed[name.casefold()][0]
    for name, times in Counter(wanted).items():
        if name not in columns:
            shown = names if len(names) < 9 else [*names[:3], "…", *names[-5:]]
            listed = ", ".join(map(repr, shown))
            raise InputError(f"{path} has no column {name!r}, which {option} names. It has {listed}.")
        if occurrences[name] > 1:
            raise InputError(f"{path} has {occurrences[name]} columns called {name!r}.")
        if times > 1:
            raise InputError(f"{option} names {name!r} more than once.")
    return [columns[name] for name in wanted]


def _as_names(names: object) -> list[str]:
    """Turn one name, or several, into a list of strings."""
    several = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    return [tidy(str(name)) for name in several]


def _is_xml(labels: Labels) -> bool:
    return isinstance(labels, PathLike) or (isinstance(labels, str) and labels.lower().endswith(".xml"))


def _read_xml(path: Path) -> list[str]:
    try:
        root = ElementTree.fromstring("\n".join(read_lines(path)).lstrip())
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not well-formed XML: {error}.") from None
    names = [tidy(label.get("name", "")) for label in root.iterfind(".//{*}label")]
    if not names or not all(names):
        raise InputError(f'{path} must list each label as <label name="..."/>.')
    return names
