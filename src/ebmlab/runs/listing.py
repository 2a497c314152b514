"""`ebmlab list`: the choices, and each run's status. It imports no Hydra or torch, and writes nothing."""

import fcntl
import textwrap
from collections import Counter
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

from ebmlab.console import make_console
from ebmlab.errors import InputError
from ebmlab.records import RunFolder

GROUPS = (
    *("study", "experiment", "module", "data", "energy", "loss", "sampler", "regulariser"),
    *("optimizer", "scheduler", "trainer", "callbacks", "recipe", "budget", "logger"),
)
MARGIN = 13


def show_list(runs_dir: Path, config_dir: str | None) -> int:
    if config_dir and not Path(config_dir).is_dir():
        raise InputError(f"--config-dir {config_dir} is not a folder")
    if runs_dir.exists() and not runs_dir.is_dir():
        raise InputError(f"{runs_dir} is not a folder")
    console = make_console()
    console.out("\n".join([*_choices(config_dir, console.width), "", *_runs(runs_dir)]))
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


def _runs(runs_dir: Path) -> Iterator[str]:
    any_run = RunFolder(Path("*"))
    paths = sorted(
        {path.parent for file in (any_run.record, any_run.lock) for path in runs_dir.glob(str(file))}
    )
    states = {path.name: _state(RunFolder(path)) for path in paths}
    counts = Counter(status for status, _ in states.values())
    yield f"Runs in {runs_dir}: {', '.join(f'{n} {status}' for status, n in counts.items()) or 'none'}"
    width = max(map(len, states), default=0)
    for name, (status, detail) in states.items():
        yield f"{status:{MARGIN}}{name:{width}}  {textwrap.shorten(detail, 120) if detail else ''}".rstrip()


def _state(folder: RunFolder) -> tuple[str, str]:
    try:
        record = folder.read()
        if record is None or record.status == "running":
            if _locked(folder):
                return "running", _progress(folder)
            record = folder.read()  # it may have ended since the first look
    except (InputError, OSError) as error:
        return "damaged", str(error).removeprefix(f"{folder.path}/")
    if record is None or record.status == "running":
        return "interrupted", ""
    if record.status == "finished":
        return "finished", next((f"{name} {value:.4g}" for name, value in record.metrics.items()), "")
    return record.status, record.message


def _locked(folder: RunFolder) -> bool:
    """Not through filelock, which writes. A run that starts at this instant just waits for the lock."""
    try:
        with folder.lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:  # held; or there is no flock here, and then the file exists only while it is held
        return True
    return False


def _progress(folder: RunFolder) -> str:
    try:
        return f"{float(folder.progress.read_text()):.0%}"
    except (OSError, ValueError):  # not started, or being written
        return ""
