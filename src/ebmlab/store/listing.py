"""`ebmlab list`: the choices, and the runs by the settings that vary. It imports no Hydra or torch."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from ebmlab.errors import InputError
from ebmlab.reports.console import make_console
from ebmlab.store.archive import echoes
from ebmlab.store.index import FIRST, IndexedRun, entries, matching, place_and_filters

GROUPS = (
    *("study", "experiment", "module", "data", "energy", "loss", "sampler", "regulariser"),
    *("optimizer", "scheduler", "trainer", "callbacks", "recipe", "budget", "logger"),
)
MARGIN, MAX_COLUMNS, MAX_VALUES = 13, 6, 12


def show_list(words: Sequence[str], config_dir: str | None) -> int:
    if config_dir and not Path(config_dir).is_dir():
        raise InputError(f"--config-dir {config_dir} is not a folder")
    runs_dir, filters = place_and_filters(words)
    console, everything = make_console(), entries(runs_dir)
    runs = matching(everything, filters)
    lines = [] if filters else [*_choices(config_dir, console.width), ""]
    counts = ", ".join(f"{n} {status}" for status, n in Counter(run.status for run in runs).items())
    among = f" (of {len(everything)})" * bool(filters)
    lines.append(f"Runs in {runs_dir}: {counts or 'none'}{among}")
    for key, _ in filters if everything and not runs else ():
        values = sorted({_shown(run.facts.get(key)) for run in everything})
        lines.append(
            f"  {key} is one of: {', '.join(values[:MAX_VALUES])}{', …' * (len(values) > MAX_VALUES)}"
        )
    tables = defaultdict(list)
    for run in runs:
        tables[str(run.settings.get("experiment", "")), str(run.settings.get("budget", ""))].append(run)
    lines += [line for key in sorted(tables) for line in ("", *_table(tables[key]))]
    console.out("\n".join(map(printable, lines)))
    return 0


def _choices(config_dir: str | None, width: int) -> Iterator[str]:
    for group in GROUPS:
        ours = _options(Path(str(files("ebmlab.configs")), group))
        # Hydra finds ours first, so a file of the same name is not a choice.
        theirs = (
            [name for name in _options(Path(config_dir, group)) if name not in ours] if config_dir else []
        )
        names = ", ".join([*ours, *(f"{name} (yours)" for name in theirs)])
        first, rest = group.ljust(MARGIN), " " * MARGIN
        yield from textwrap.wrap(
            names, width, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
        )


def _options(folder: Path) -> list[str]:
    return sorted(path.stem for path in folder.glob("[!.]*.yaml"))


def _table(runs: list[IndexedRun]) -> Iterator[str]:
    """Of one experiment and budget, after a line with what they share."""
    varying = _varying(runs)
    # With too many for columns, a run names only the arguments that are not the usual ones.
    rare = [key for key in varying if "." in key and len(varying) > MAX_COLUMNS]
    columns = [key for key in varying if key not in rare]
    counts = {key: Counter(_shown(run.facts[key]) for run in runs if key in run.facts) for key in rare}
    usual = {key: values.most_common(1)[0][0] for key, values in counts.items()}
    shared = (key for key in FIRST[1:] if key not in varying and runs[0].facts.get(key, "") != "")
    if heading := " ".join(f"{key}={_shown(runs[0].facts[key])}" for key in shared):
        yield heading
    if usual:
        yield f"unless a run says otherwise: {' '.join(f'{key}={value}' for key, value in usual.items())}"

    rows, settings = [], set()
    for run in sorted(runs, key=lambda run: [_order(run.facts.get(key)) for key in varying]):
        values = {key: _shown(run.facts[key]) for key in varying if key in run.facts}
        unusual = " ".join(
            f"{key}={values[key]}" for key in rare if values.get(key, usual[key]) != usual[key]
        )
        score = next((f"{name} {value:.4g}" for name, value in run.metrics.items()), "")
        started = run.record.provenance.started[:16].replace("T", " ") if run.record else ""
        first = [run.status, *(values.get(key, "") for key in columns), score, started]
        rows.append([*first, run.folder.name, f"{unusual} {textwrap.shorten(run.detail, 120)}".strip()])
        settings.add(tuple(values.items()))
    rows.insert(0, ["status", *columns, "score", "started (UTC)", "folder", ""])
    # Runs with equal settings differ in their code or files, and then their dates tell them apart.
    yield from aligned(rows if len(settings) < len(runs) else [row[:-3] + row[-2:] for row in rows])


def _varying(runs: list[IndexedRun]) -> list[str]:
    """An option's arguments count only if they vary among the runs that have that option."""
    values = defaultdict(set)
    keys = {key for run in runs for key in run.facts} - {"status", "device"}
    keys -= {key for run in runs if run.record for key in run.record.provenance_keys}
    keys -= echoes([run.settings for run in runs])
    for key in keys:
        owner = key.partition(".")[0] if "." in key else ""
        if not (key.endswith("_seed") and all(run.facts.get(key) == run.facts.get("seed") for run in runs)):
            for run in runs:
                values[key, run.facts.get(owner)].add(repr(run.facts.get(key)))
    varying = {key for (key, _), seen in values.items() if len(seen) > 1}
    return sorted(varying, key=lambda k: (k == "seed", FIRST.index(k) if k in FIRST else 99, "." in k, k))


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_shown, value))}]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _order(value: Any) -> tuple[bool, float, str]:
    return (False, value, "") if isinstance(value, int | float) else (True, 0, str(value))


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def printable(line: str) -> str:
    """A tag or a name must not start a line of its own, or steer the terminal."""
    return line if line.isprintable() else "".join(c if c.isprintable() else " " for c in line)
