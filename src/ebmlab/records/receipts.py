"""Which wandb run shows a folder's results in full. A receipt is a cache: without it, they are sent again."""

import hashlib
import json
from pathlib import Path
from typing import Any, Self

from ebmlab.errors import InputError
from ebmlab.records.manifest import Manifest
from ebmlab.records.stored import Stored
from ebmlab.records.study import Column, Row


class Receipt(Stored):
    id: str  # wandb's
    online: bool
    content: str  # a digest of what may change while the folder and the group stay the same
    pictures: list[str]  # the keys that were logged with such values
    tables: list[str]

    @staticmethod
    def path(folder: Path, project: str, group: str) -> Path:
        return folder / "wandb" / "receipts" / f"{digest([project, group])}.json"

    @classmethod
    def find(cls, folder: Path, project: str, group: str) -> Self | None:
        try:
            return cls.read(cls.path(folder, project, group))
        except (OSError, InputError):
            return None


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def cell_group(study: str, row: Row, column: Column) -> str:
    """Columns that only read another metric of the same runs share their row's group."""
    own_runs = column.overrides or column.gradient_ratio is not None or column.name in row.by_column
    return " / ".join([study, row.name, *[column.name] * bool(own_runs)])


def study_group(manifest: Manifest) -> str:
    """Of the one run that holds the study's tables and figures."""
    return f"{manifest.name}, budget {manifest.budget}"
