"""Recognise a command whose runs have all ended, without checking them again.

Checking a run imports Lightning and reads the data, which takes seconds. A command therefore stores what its
check found, with a stamp of every file and folder that the check read. If the same command finds those, our
own files and the installed libraries as they were, the check would find the same runs.

The stored check never decides that something has changed, and nothing is ever trained from it. After any
change or doubt, the command simply checks again.
"""

import hashlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from pydantic_core import to_jsonable_python

import ebmlab
from ebmlab.errors import InputError
from ebmlab.files.network import offline
from ebmlab.files.stamps import Stamps, are_current, files_below, stamp
from ebmlab.files.watching import watching_inputs
from ebmlab.launch.engines import Engine
from ebmlab.runs.calibration import chosen_beta
from ebmlab.runs.config import CONFIG_MODULE
from ebmlab.runs.run import Run
from ebmlab.store.manifests import Manifest
from ebmlab.store.records import LIBRARY_SUFFIX, Stored
from ebmlab.training.parts import nodes_in

# We know what these classes read. A user's code may read anything, so its runs are always checked.
_KNOWN_TARGETS = re.compile(r"ebmlab\.|torch\.optim\.|pytorch_lightning\.(Trainer$|callbacks\.|loggers\.)")
# These environment variables say where data and weights are found, and which devices there are.
_VARIABLES = (
    "EBMLAB_",
    "HOME",
    "XDG_CACHE_HOME",
    "TORCH_HOME",
    "HF_",
    "HUGGINGFACE_",
    "CUDA_VISIBLE_DEVICES",
)
_CODE_SUFFIXES = (".py", ".pyc", ".so")
_LIVE_FOLDERS = ("/proc/", "/sys/")

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class StoredCheck(Stored):
    """Hold what a command's check found, and what that depended on."""

    installation: str  # a hash of the stamps of our own files and of the installed libraries
    inputs: Stamps
    runs: list[Run]
    manifest: Manifest | None = None  # A study has one.


class Checks:
    """Carry out the checks of one command, and store them for when the command is repeated.

    Args:
        runs_dir: The runs folder. The check is stored in its subfolder `cache/checks`.
        request: Plain values that say all that the command asks for, such as its composed configs.
    """

    def __init__(self, runs_dir: Path, request: object) -> None:
        self._runs_dir = runs_dir.expanduser().absolute()
        variables = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
        name = _digest([request, Path.cwd(), variables, sys.executable])
        self._path = self._runs_dir / "cache" / "checks" / f"{name}.json"
        self._installation = _digest([sys.version, {str(path): stamp(path) for path in _installed_files()}])
        self._inputs: Stamps = {}

    def finished(self) -> StoredCheck | None:
        """Return the command's earlier check, if that still holds and all its runs have ended."""
        with suppress(OSError, InputError):  # If a record is damaged, the check will say so.
            stored = StoredCheck.read(self._path)
            is_current = stored.installation == self._installation and are_current(stored.inputs)
            if is_current and all(map(_is_still_done, stored.runs)):
                return stored
        return None

    def call(self, engine: Engine, check: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """Have the engine call a function that checks runs, and note what it reads."""
        result, inputs = engine.call(_watched, self._runs_dir, check, arguments)
        self._inputs = inputs | self._inputs
        return result

    def store(self, runs: Sequence[Run], manifest: Manifest | None = None) -> None:
        """Store the check, if the runs have ended and depend on nothing that we could not see."""
        with suppress(OSError, InputError):  # The results are safe, so a full disk must not fail the command.
            are_settled = runs and all(_has_known_inputs(run) and _is_still_done(run) for run in runs)
            if are_settled and _runs_what_is_installed():
                stored = StoredCheck(
                    installation=self._installation, inputs=self._inputs, runs=list(runs), manifest=manifest
                )
                stored.write(self._path)


def _has_known_inputs(run: Run) -> bool:
    """Return whether the run's check depends on nothing but its config, our code, libraries and files."""
    if run.config["reuse"] != "same_code":  # Which run is adopted depends on all the others.
        return False
    if run.stands_in_for and not offline():  # The next download may succeed.
        return False
    sources = run.code | run.scoring_code
    return (
        all(name.startswith("ebmlab/") or name.endswith(LIBRARY_SUFFIX) for name in sources)
        and all(_KNOWN_TARGETS.match(node["_target_"]) for node in nodes_in(run.config))
        and all(map(_has_known_inputs, [*run.needs.values(), *filter(None, [run.pilot])]))
    )


def _is_still_done(run: Run) -> bool:
    """Return whether the run's folder holds its result, and any pilot still gives it the same β."""
    record = run.folder.read()
    if not (record and record.code == run.code and run.is_done()) or run.awaits_pilot:
        return False
    return not run.pilot or chosen_beta(run.config["gradient_ratio"], run.pilot) == run.config["beta"]


def _watched(
    runs_dir: Path, check: Callable[..., Result], arguments: tuple[object, ...]
) -> tuple[Result, Stamps]:
    """Call the check, and stamp each of its inputs before it is read."""
    inputs: Stamps = {}

    def note(path: Path) -> None:
        name = str(path)
        if name in inputs or path.suffix in _CODE_SUFFIXES or name.startswith(_LIVE_FOLDERS):
            return
        # The check looks through all runs, which come and go. `_is_still_done` reads those that matter.
        if path != runs_dir and not (path.name == "record.json" and path.parent.parent == runs_dir):
            inputs[name] = stamp(path)

    with watching_inputs(note):
        return check(*arguments), inputs


def _runs_what_is_installed() -> bool:
    """Return whether no code has changed since this process imported ebmlab, as it may in a notebook."""
    return all(path.stat().st_ctime < ebmlab._IMPORTED_AT for path in _installed_files() if path.exists())


def _installed_files() -> Iterator[Path]:
    """Yield our own files, and the metadata of each installed library, whose name has its version."""
    yield from files_below(Path(ebmlab.__file__).parent)
    yield from files_below(Path(str(files(CONFIG_MODULE))))
    for folder in map(Path, sys.path):
        for metadata in folder.absolute().glob("*.*-info"):
            yield from (metadata, metadata / "METADATA", metadata / "PKG-INFO")


def _digest(content: object) -> str:
    text = json.dumps(to_jsonable_python(content, fallback=str), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:24]
