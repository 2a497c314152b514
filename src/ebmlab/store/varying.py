"""Find the settings that tell runs apart, and order their values. This needs no Hydra or torch."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from ebmlab.store.archive import echoes


def varying_settings(
    runs: Sequence[Mapping[str, Any]],
    owners: Callable[[str], Iterable[str]],
    ignored: Iterable[str] = (),
) -> list[dict[str, Any]]:
    """Return, for each run, the settings that tell it from the other runs.

    An option's arguments count only where they vary among the runs that have that option. If only one of
    two energies has a `width`, and it is always 64, then the energy varies and the width does not. A setting
    that only repeats another, as `optimizer.lr` repeats `experiment.learning_rate`, is left out.

    Args:
        runs: Each run's settings, under dotted keys.
        owners: Maps a key to the keys that choose the options it belongs to, such as `energy.width` to
            `["energy"]`.
        ignored: Keys that never count.

    Returns:
        A dictionary for each run, with its keys sorted. A key that the run lacks has the value None. The
        union of all their keys is the set of settings that vary.

    Example:
        >>> runs = [{"net": "linear"}, {"net": "mlp", "net.width": 32}, {"net": "mlp", "net.width": 64}]
        >>> varying_settings(runs, lambda key: ["net"] if "." in key else [])
        [{'net': 'linear'}, {'net': 'mlp', 'net.width': 32}, {'net': 'mlp', 'net.width': 64}]
    """
    keys = {key for run in runs for key in run} - set(ignored) - echoes(runs)
    found: list[dict[str, Any]] = [{} for _ in runs]
    for key in sorted(keys):
        values = [_comparable(run.get(key)) for run in runs]
        if len(set(values)) == 1:
            continue
        owner_keys = list(owners(key))
        options = [tuple(_comparable(run.get(owner)) for owner in owner_keys) for run in runs]
        values_of_option: dict[Hashable, set[Hashable]] = defaultdict(set)
        for option, value in zip(options, values, strict=True):
            values_of_option[option].add(value)
        for run, option, settings in zip(runs, options, found, strict=True):
            if len(values_of_option[option]) > 1:
                settings[key] = run.get(key)
    return found


def value_order(value: Any) -> tuple[int, float, str]:
    """Return a sort key that puts unset values first, then numbers by their value, and then text."""
    if isinstance(value, int | float):
        return 1, value, ""
    return (2 if value else 0), 0, str(value)


def _comparable(value: Any) -> Hashable:
    return value if isinstance(value, Hashable) else repr(value)
