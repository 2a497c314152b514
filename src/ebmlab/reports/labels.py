"""Naming and ordering a sweep's rows by the keys that vary."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

from ebmlab.reports.grouping import Settings

MOST_KEYS = 4  # with more, a name gives only the values that are not the usual ones
_IDENTITY_NOTES = {
    "code": "In a row's name, code is a digest of the files that define your own classes.",
    "revision": "In a row's name, revision is the experiment's, which a fix that changes results raises.",
    "version": "Versions are runs with equal settings and different ids, as after an edit, oldest first.",
}


class Labels:
    def __init__(self, rows: list[Settings]) -> None:
        self._varied = _varied(rows)
        ordered = sorted(rows, key=lambda row: _order(self._varied[row]))
        self._counts: dict[str, Counter[Any]] = defaultdict(Counter)
        for row in ordered:
            for key, value in self._varied[row].items():
                self._counts[key][value] += 1
        self._usual = {}
        if any(len(settings) > MOST_KEYS for settings in self._varied.values()):
            self._usual = {key: counts.most_common(1)[0][0] for key, counts in sorted(self._counts.items())}

        self.names: dict[Settings, str] = {}  # in the table's order
        seen: Counter[str] = Counter()  # values can differ and read alike, as 1 and "1" do
        for row in ordered:
            name = _spelled(self._named(row)) or ("the usual settings" if self._usual else "all runs")
            seen[name] += 1
            self.names[row] = name if seen[name] == 1 else f"{name} ({seen[name]})"

    def plainest(self, rows: Iterable[Settings]) -> Settings:
        """The row with the usual settings, or else the one whose values are nearest zero, such as beta=0."""
        return min(rows, key=lambda row: (len(self._named(row)), _order(self._varied[row], by_size=True)))

    def notes(self) -> list[str]:
        usual = [f"Unless a row says otherwise: {_spelled(self._usual)}."] * bool(self._usual)
        return usual + [text for key, text in _IDENTITY_NOTES.items() if key in self._counts]

    def _named(self, row: Settings) -> dict[str, Any]:
        return {key: v for key, v in self._varied[row].items() if not self._usual or v != self._usual[key]}


def _varied(rows: list[Settings]) -> dict[Settings, dict[str, Any]]:
    """What tells each row from the others. A class's arguments and code count if they vary for it."""
    shared = frozenset.intersection(*rows)
    differing = {row: dict(row - shared) for row in rows}
    keys = sorted({key for settings in differing.values() for key in settings})
    nodes = [key.removesuffix("_target_") for key in keys if key.endswith("._target_")]
    owners = {
        key: {f"{n}_target_" for n in nodes if key == "code" or key.startswith(n)} - {key} for key in keys
    }
    values: dict[Hashable, set[Any]] = defaultdict(set)

    def for_its_class(settings: dict[str, Any], key: str) -> set[Any]:
        return values[key, *map(settings.get, owners[key])]

    for settings in differing.values():
        for key in keys:
            for_its_class(settings, key).add(settings.get(key))
    return {
        row: {key: settings.get(key) for key in keys if len(for_its_class(settings, key)) > 1}
        for row, settings in differing.items()
    }


def _spelled(settings: dict[str, Any]) -> str:
    words = []
    for key, value in settings.items():
        text = "unset" if value in (None, "") else str(value)
        if key.endswith("._target_"):
            key, text = key.removesuffix("._target_"), re.sub(r"^ebmlab\.(\w+\.)*", "", text)
        words.append(f"{key}={text.removesuffix('.0') if isinstance(value, float) else text}")
    return ", ".join(words)


def _order(settings: dict[str, Any], by_size: bool = False) -> list[tuple]:
    """For each key: unset first, then numbers, then text."""

    def place(value: Any) -> tuple:
        if isinstance(value, int | float):
            return 1, abs(value) if by_size else value
        return 2 * bool(value), str(value)

    return [(key, place(value)) for key, value in settings.items()]
