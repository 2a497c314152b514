"""`ebmlab list` shows the studies, the config options and the runs. It imports no Hydra or torch."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from ebmlab.errors import InputError
from ebmlab.reports.console import make_console
from ebmlab.store.index import MAIN_KEYS, Filter, IndexedRun, entries, folder_and_filters, matching
from ebmlab.store.varying import value_order, varying_settings
from ebmlab.studies.catalogue import Entry, catalogue_lines, shipped_studies

GROUPS = (
    *("experiment", "module", "data", "energy", "loss", "sampler", "regulariser"),
    *("optimizer", "scheduler", "trainer", "callbacks", "recipe", "budget", "logger"),
)
GROUP_NAME_WIDTH = 13
MAX_COLUMNS = 6
MAX_SUGGESTED_VALUES = 12
MAX_DETAIL_LENGTH = 120


def show_list(words: Sequence[str], config_dir: str | None) -> int:
    """Print the runs that match the filters in `words`, and return the exit code.

    Without a filter, the studies and the options of each config group come first.
    """
    if config_dir and not Path(config_dir).is_dir():
        raise InputError(f"--config-dir {config_dir} is not a folder")
    runs_dir, filters = folder_and_filters(words)
    console = make_console()
    lines: list[str] = []
    if not filters:
        lines += catalogue_lines(_studies(config_dir), console.width)
        lines += [*_choices(config_dir, console.width), ""]
    lines += _describe_runs(runs_dir, filters)
    console.out("\n".join(map(printable, lines)))
    return 0


def _studies(config_dir: str | None) -> list[Entry]:
    """Return our studies, and then the user's own."""
    entries = shipped_studies(Path(str(files("ebmlab.configs")), "study"))
    if config_dir:
        folder = Path(config_dir, "study")
        ours = {entry.name for entry in entries}
        names = [name for name in _options_in(folder) if name not in ours]
        entries += [Entry(name, "yours", _question_in(folder / f"{name}.yaml")) for name in names]
    return entries


def _question_in(path: Path) -> str:
    """Return the question of a user's study, if it has one."""
    import yaml  # Only a user's studies need it.

    try:
        study = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError):
        return "This file cannot be read as YAML."
    return str(study.get("question") or "") if isinstance(study, dict) else ""


def _choices(config_dir: str | None, width: int) -> Iterator[str]:
    """Yield the lines that name each config group's options."""
    for group in GROUPS:
        names = _options_in(Path(str(files("ebmlab.configs")), group))
        if config_dir:
            # Hydra finds ours first, so a user's file of the same name is not a choice.
            names += [f"{name} (yours)" for name in _options_in(Path(config_dir, group)) if name not in names]
        yield from textwrap.wrap(
            ", ".join(names),
            width,
            initial_indent=group.ljust(GROUP_NAME_WIDTH),
            subsequent_indent=" " * GROUP_NAME_WIDTH,
            break_on_hyphens=False,
        )


def _options_in(folder: Path) -> list[str]:
    return sorted(path.stem for path in folder.glob("[!.]*.yaml"))


def _describe_runs(runs_dir: Path, filters: Sequence[Filter]) -> Iterator[str]:
    """Yield a summary, and then a table for each experiment and budget."""
    everything = entries(runs_dir)
    matched = matching(everything, filters)
    asks_for_pilots = any(key == "pilot" for key, _ in filters)
    # A pilot that has no result is shown, because it is the reason why other runs have not started.
    runs = [run for run in matched if asks_for_pilots or not (run.is_pilot and run.status == "finished")]

    statuses = Counter(run.status for run in runs)
    counts = ", ".join(f"{count} {status}" for status, count in statuses.items()) or "none"
    yield (
        f"Runs in {runs_dir}: {counts} (of {len(everything)})" if filters else f"Runs in {runs_dir}: {counts}"
    )
    if len(runs) < len(matched):
        yield f"Finished pilot runs, which the filter pilot=true shows: {len(matched) - len(runs)}"
    if everything and not matched:
        for key, _ in filters:
            yield f"  {key} is one of: {_values_of(key, everything)}"

    tables = defaultdict(list)
    for run in runs:
        tables[str(run.settings.get("experiment", "")), str(run.settings.get("budget", ""))].append(run)
    for experiment_and_budget in sorted(tables):
        yield ""
        yield from _table(tables[experiment_and_budget])


def _values_of(key: str, runs: Sequence[IndexedRun]) -> str:
    values = sorted({_spelled(run.facts.get(key)) for run in runs})
    if len(values) > MAX_SUGGESTED_VALUES:
        values = [*values[:MAX_SUGGESTED_VALUES], "…"]
    return ", ".join(values)


def _table(runs: list[IndexedRun]) -> Iterator[str]:
    """Yield the table of runs with one experiment and budget, after a line with what they share."""
    varying = _varying_keys(runs)
    # With too many for columns, a run names only those arguments in which it differs from most runs.
    arguments = [key for key in varying if "." in key] if len(varying) > MAX_COLUMNS else []
    usual = {key: _most_common_value(key, runs) for key in arguments}
    columns = [key for key in varying if key not in usual]

    first = runs[0].facts
    shared = [key for key in MAIN_KEYS if key not in ("status", *varying) and first.get(key, "") != ""]
    if shared:
        yield _as_overrides(_spelled_values(runs[0], shared))
    if usual:
        yield f"unless a run says otherwise: {_as_overrides(usual)}"

    # Runs with equal settings differ in their code or files, and then their dates tell them apart.
    shows_dates = len({tuple(_spelled_values(run, varying).items()) for run in runs}) < len(runs)
    heading = ["status", *columns, "score"]
    if shows_dates:
        heading.append("started (UTC)")
    ordered = sorted(runs, key=lambda run: [value_order(run.facts.get(key)) for key in varying])
    rows = [_row(run, columns, usual, shows_dates) for run in ordered]
    yield from aligned([[*heading, "folder", ""], *rows])


def _row(run: IndexedRun, columns: Sequence[str], usual: dict[str, str], shows_date: bool) -> list[str]:
    """Return a run's cells. The last has its arguments that are not the `usual` ones, and its detail."""
    values = _spelled_values(run, columns)
    first_score = next((f"{name} {value:.4g}" for name, value in run.metrics.items()), "")
    cells = [run.status, *(values.get(key, "") for key in columns), first_score]
    if shows_date:
        cells.append(run.record.provenance.started[:16].replace("T", " ") if run.record else "")
    unusual = {key: value for key, value in _spelled_values(run, list(usual)).items() if value != usual[key]}
    remarks = f"{_as_overrides(unusual)} {textwrap.shorten(run.detail, MAX_DETAIL_LENGTH)}"
    return [*cells, run.folder.name, remarks.strip()]


def _varying_keys(runs: list[IndexedRun]) -> list[str]:
    """Return the keys that tell the runs apart, in the order of the table's columns."""
    ignored = {"status", "device"}
    ignored |= {key for run in runs if run.record for key in run.record.provenance_keys}
    for key in {key for run in runs for key in run.facts if key.endswith("_seed")}:
        if all(run.facts.get(key) == run.facts.get("seed") for run in runs):
            ignored.add(key)
    found = varying_settings([run.facts for run in runs], _group_of, ignored)
    return sorted({key for settings in found for key in settings}, key=_column_order)


def _group_of(key: str) -> list[str]:
    """Return the config group whose option takes this argument, if it is an argument."""
    return [key.partition(".")[0]] if "." in key else []


def _column_order(key: str) -> tuple[bool, int, bool, str]:
    """Sort the main keys first, then other plain keys, then dotted ones, and the seed last."""
    place = MAIN_KEYS.index(key) if key in MAIN_KEYS else len(MAIN_KEYS)
    return key == "seed", place, "." in key, key


def _most_common_value(key: str, runs: Sequence[IndexedRun]) -> str:
    counts = Counter(_spelled(run.facts[key]) for run in runs if key in run.facts)
    return counts.most_common(1)[0][0]


def _spelled_values(run: IndexedRun, keys: Sequence[str]) -> dict[str, str]:
    return {key: _spelled(run.facts[key]) for key in keys if key in run.facts}


def _as_overrides(values: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())


def _spelled(value: Any) -> str:
    """Write a value as an override would."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, list):
        return f"[{','.join(map(_spelled, value))}]"
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return str(value)


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield each row as a line, with its cells padded into columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def printable(line: str) -> str:
    """Replace control characters with spaces, so that a user's text cannot steer the terminal."""
    if line.isprintable():
        return line
    return "".join(character if character.isprintable() else " " for character in line)
