"""Decide which override wins when several set the same thing, and which of those cases are refused.

Overrides come in levels, such as a study's base, a column, a row and the command line. A later level wins
over an earlier one. `beta` and `gradient_ratio` count as one setting, because each decides β.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from hydra.core.override_parser.types import Override

from ebmlab.errors import InputError
from ebmlab.runs.config import BETA_KEYS, key_of, parse
from ebmlab.store.records import dotted


def keys_set_by(override: Override) -> set[str]:
    """Return the dotted keys that an override sets. One such as `data={path:a}` sets `data.path`."""
    value = override.value()
    if isinstance(value, dict):
        return set(dotted(value, f"{override.key_or_group}."))
    return {override.key_or_group}


def merged(*levels: Sequence[str]) -> tuple[str, ...]:
    """Join levels of overrides, and keep `beta` or `gradient_ratio` only from the last level that has one."""
    lines: list[str] = []
    for level in levels:
        lines = [*yielding_to(level, lines), *level]
    return tuple(lines)


def yielding_to(later: Sequence[str], earlier: Sequence[str]) -> list[str]:
    """Return the `earlier` overrides, without those that decide β if the `later` ones do."""
    if any(key_of(line) in BETA_KEYS for line in later):
        return [line for line in earlier if key_of(line) not in BETA_KEYS]
    return list(earlier)


def with_sweeper_params(params: Mapping[str, Any], overrides: Sequence[str]) -> list[str]:
    """Put `hydra.sweeper.params` before the command line's overrides, without the keys that those set."""
    given = set(map(key_of, overrides))
    in_yaml = [
        f"{key}={'null' if value is None else value}"
        for key, value in dotted(params).items()
        if key_of(key) not in given
    ]
    return list(merged(in_yaml, overrides))


def replacements(overrides: Sequence[str]) -> list[tuple[Override, Override]]:
    """Return each override of one level that a later one replaces, together with that later one."""
    latest: dict[str, Override] = {}
    pairs = []
    for override in parse(overrides):
        for key in sorted(keys_set_by(override)):
            earlier = latest.get(key)
            latest[key] = override
            # Deleting a key and adding it again is how Hydra replaces a whole mapping.
            if earlier and not earlier.is_delete() and _value_text(earlier) != _value_text(override):
                pairs.append((earlier, override))
    return pairs


def command_line_notes(overrides: Sequence[str]) -> list[str]:
    """Return a note for each key that the command line gives twice, and refuse to drop a sweep that way.

    The later value wins, as it does in Hydra, so that a script's arguments can follow its defaults.
    """
    notes = []
    for earlier, later in replacements(overrides):
        if earlier.is_sweep_override():
            raise InputError(f"{earlier.input_line} would be ignored, as {later.input_line} follows it")
        notes.append(f"note: {later.input_line} replaces the earlier {earlier.input_line}")
    return notes


def _value_text(override: Override) -> str:
    return str(override.input_line).partition("=")[2]
