"""Name and order the rows of a sweep by the settings that vary between them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from ebmlab.reports.sweep_rows import Rows, Settings, is_regulariser_key
from ebmlab.store.varying import value_order, varying_settings

MAX_KEYS = 4  # With more than this in any name, names give only the values that are not the usual ones.
BETA_KEYS = ("gradient_ratio", "beta")
_IDENTITY_NOTES = {
    "code": "In a row's name, code numbers the versions of the code that trained it, oldest first.",
    "scoring code": "In a row's name, scoring code numbers the versions of the code that scored it.",
    "version": (
        "In a row's name, version numbers runs that have equal settings but other inputs, oldest first. "
        "A file that a setting names may have changed, or the training data."
    ),
}


class Labels:
    """Give a table's rows names such as "beta=0.1, energy=mlp".

    Attributes:
        names: The name of each row, in the table's order.
    """

    def __init__(self, rows: Rows) -> None:
        self._varying = _varying(list(rows))
        self._options = _option_names(rows)
        ordered = sorted(rows, key=lambda row: (not _has_ratio_zero(row), _order(self._varying[row])))
        self._counts: dict[str, Counter[Any]] = defaultdict(Counter)
        for row in ordered:
            for key, value in self._varying[row].items():
                self._counts[key][value] += 1
        self._usual: dict[str, Any] = {}
        if any(len(settings) > MAX_KEYS for settings in self._varying.values()):
            self._usual = {key: counts.most_common(1)[0][0] for key, counts in sorted(self._counts.items())}

        self.names: dict[Settings, str] = {}
        seen: Counter[str] = Counter()  # Values can differ and still read alike, as 1 and "1" do.
        for row in ordered:
            name = self._spelled(self._in_name(row)) or ("the usual settings" if self._usual else "all runs")
            seen[name] += 1
            self.names[row] = name if seen[name] == 1 else f"{name} ({seen[name]})"

    def baseline(self, rows: Iterable[Settings]) -> Settings:
        """Choose the row at `gradient_ratio=0`, else the usual settings, else the values nearest zero."""

        def rank(row: Settings) -> tuple[Any, ...]:
            settings = self._varying[row]
            sizes = {key: abs(value) if _is_number(value) else value for key, value in settings.items()}
            return not _has_ratio_zero(row), len(self._in_name(row)), _order(sizes)

        return min(rows, key=rank)

    def tell_beta(self) -> bool:
        """Return whether every row's β can be read from the names."""
        return all("beta" in settings for settings in self._varying.values())

    def plotted_setting(self) -> str | None:
        """Return the numeric setting to plot against: the gradient ratio, else β, else the first."""
        numeric = [
            key
            for key, values in self._counts.items()
            if all(map(_is_number, values))
            and key not in _IDENTITY_NOTES
            and not key.startswith("evaluation.")
        ]
        preferred = [key for key in BETA_KEYS if key in numeric]
        return next(iter(preferred or numeric), None)

    def lines(self, against: str) -> dict[str, list[str]]:
        """Group the rows that differ only in the setting `against`. Return their names under a label."""
        along = BETA_KEYS if against in BETA_KEYS else (against,)
        others = {
            row: {key: value for key, value in self._in_name(row).items() if key not in along}
            for row in self.names
        }
        # A row at gradient_ratio=0 has no regulariser in its name, and starts the line of each regulariser.
        shared = [row for row in self.names if _has_ratio_zero(row) and against in BETA_KEYS]
        lines: dict[str, list[str]] = {}
        for row, name in self.names.items():
            if row in shared:
                continue
            label = self._spelled(others[row])
            if label not in lines:
                starts = (start for start in shared if others[start].items() <= others[row].items())
                lines[label] = [self.names[start] for start in starts]
            lines[label].append(name)
        return lines

    def notes(self) -> list[str]:
        """Return the notes that a reader needs to understand the names."""
        notes = [text for key, text in _IDENTITY_NOTES.items() if key in self._counts]
        if self._usual:
            notes.insert(0, f"Unless a row says otherwise: {self._spelled(self._usual)}.")
        return notes

    def _in_name(self, row: Settings) -> dict[str, Any]:
        if not self._usual:
            return self._varying[row]
        return {key: value for key, value in self._varying[row].items() if value != self._usual[key]}

    def _spelled(self, settings: dict[str, Any]) -> str:
        words = []
        for key, value in settings.items():
            text = "unset" if value in (None, "") else str(value)
            if isinstance(value, float):
                text = text.removesuffix(".0")
            if key.endswith("._target_"):
                text = self._options.get((key, value)) or re.sub(r"^ebmlab\.(\w+\.)*", "", text)
            words.append(f"{key.removesuffix('._target_')}={text}")
        return ", ".join(words)


def _varying(rows: list[Settings]) -> dict[Settings, dict[str, Any]]:
    """Return the settings that tell each row from the others."""
    settings = [dict(row) for row in rows]
    class_keys = sorted({key for row in settings for key in row if key.endswith("._target_")})

    def owners(key: str) -> list[str]:
        if key == "code":  # Another class is expected to bring other code.
            return class_keys
        return [
            owner for owner in class_keys if owner != key and key.startswith(owner.removesuffix("_target_"))
        ]

    found = dict(zip(rows, varying_settings(settings, owners), strict=True))
    for row, varying in found.items():
        # A row goes by whichever of β and the gradient ratio the user gave.
        varying.pop("beta" if "gradient_ratio" in dict(row) else "gradient_ratio", None)
        if _has_ratio_zero(row):
            found[row] = {key: value for key, value in varying.items() if not is_regulariser_key(key)}
    return found


def _option_names(rows: Rows) -> dict[tuple[str, Any], str]:
    """Map a class to the option that selected it, as in `regulariser=spread`, where all runs agree."""
    options: dict[tuple[str, Any], set[str]] = defaultdict(set)
    for runs in rows.values():
        for run in runs:
            config = run.record.config
            for group, option in config.get("choices", {}).items():
                options[f"{group}._target_", (config.get(group) or {}).get("_target_")].add(option)
    return {key: names.pop() for key, names in options.items() if len(names) == 1}


def _has_ratio_zero(row: Settings) -> bool:
    return ("gradient_ratio", 0) in row


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)  # A bool is not one.


def _order(settings: dict[str, Any]) -> list[tuple[str, tuple[int, float, str]]]:
    return [(key, value_order(value)) for key, value in settings.items()]
