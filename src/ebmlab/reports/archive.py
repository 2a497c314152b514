"""The records and manifests in one or more runs folders, which may hold copies of the same run."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from ebmlab.errors import InputError
from ebmlab.manifests import Manifest, RunReference
from ebmlab.records import FORMAT, Record, RunFolder, Stored

MOST_NESTING = 2  # a machine's whole runs folder may be copied in, as in runs/laptop/runs
_NO_RUNS = ("cache", "reports", "studies", "sweeps")
_S = TypeVar("_S", bound=Stored)


@dataclass(frozen=True, slots=True)
class Copy:
    """A run's folder. It has no record if that is missing or cannot be read."""

    folder: RunFolder
    record: Record | None
    unreadable: bool = False


class Archive:
    def __init__(self, *runs_dirs: Path) -> None:
        self.runs_dir = runs_dirs[0]
        self.manifests: list[Manifest] = []
        self.problems: list[str] = []  # each file that could not be read, and why
        self.by_id: dict[str, list[Copy]] = defaultdict(list)
        self._by_name: dict[str, list[Copy]] = defaultdict(list)
        self._manifest_files: set[bytes] = set()
        for runs_dir in {path.resolve(): path for path in runs_dirs}.values():
            for name, copy in self._scan(runs_dir, MOST_NESTING):
                self._by_name[name].append(copy)
                if copy.record:
                    self.by_id[copy.record.id].append(copy)

    def find(self, reference: RunReference) -> Copy:
        """The copy that got furthest. A folder's name ends in its id, which a renamed copy keeps."""
        name = reference.folder
        copies = self.by_id.get(name.rpartition("_")[2]) or self._by_name.get(name)
        if not copies:
            return Copy(RunFolder(self.runs_dir / name), None)
        return best(copies, reference.evaluation)

    def _scan(self, folder: Path, nesting: int) -> Iterator[tuple[str, Copy]]:
        for path in sorted([*folder.glob("studies/*.json"), *folder.glob("studies/versions/*.json")]):
            # macOS adds a hidden companion to each file of an archive.
            if not path.name.startswith(".") and (manifest := self._read(Manifest, path)):
                self.manifests.append(manifest)
        try:
            with os.scandir(folder) as entries:
                names = sorted(entry.name for entry in entries if entry.is_dir())
        except FileNotFoundError:
            return
        except OSError as error:
            self.problems.append(f"{folder} cannot be read: {error.strerror}")
            return
        for name in names:
            run = RunFolder(folder / name)
            if os.path.exists(path := run.record):  # noqa: PTH110  Path.exists raises if not allowed
                record = self._read(Record, path)
                yield name, Copy(run, record, unreadable=record is None)
            elif nesting and name not in _NO_RUNS:
                yield from self._scan(run.path, nesting - 1)

    def _read(self, kind: type[_S], path: Path) -> _S | None:
        try:
            content = path.read_bytes()
            if kind is Manifest:  # each is stored under two names, and can be large
                if content in self._manifest_files:
                    return None
                self._manifest_files.add(content)
            # `read` parses twice, to tell a newer format from damage. Only a refusal needs that.
            with suppress(ValidationError):
                if (stored := kind.model_validate_json(content)).format == FORMAT:
                    return stored
            return kind.read(path)
        except InputError as error:
            self.problems.append(str(error))
        except OSError as error:
            self.problems.append(f"{path} cannot be read: {error.strerror}")
        return None


def best(copies: list[Copy], evaluation: str) -> Copy:
    """A copy with a result before any other. Of two results the earlier counts, whichever is better."""

    def rank(copy: Copy) -> tuple:
        if (record := copy.record) is None:
            return (True, True, True)
        settled = evaluation in record.evaluations or record.status == "diverged"
        return (not settled, record.status != "finished" and not settled, False, record.provenance.started)

    return copies[0] if len(copies) == 1 else min(copies, key=rank)
