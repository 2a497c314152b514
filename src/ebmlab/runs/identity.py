"""A run's id: a hash of everything that decides its result, and of nothing else."""

import hashlib
import inspect
import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from ebmlab.runs.parts import Part
from ebmlab.runs.settings import Settings

# Code whose changes an experiment's revision or the recorded versions cover.
_NOT_THE_USERS = {"ebmlab", "torch", "torchvision", "sklearn", "pytorch_lightning", *sys.stdlib_module_names}


def fingerprint(**facts: Any) -> str:
    text = json.dumps(to_jsonable_python(facts, fallback=str), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def run_id(settings: Settings, data_digest: str, needed_ids: dict[str, str]) -> str:
    return fingerprint(
        settings={key: essence(part) for key, part in settings.training.items()},
        **settings.root.model_dump(include={"budget", "beta", "seed", "tag"}),
        revision=settings.experiment.revision,
        data=data_digest,
        needs=needed_ids,
    )


def evaluation_id(settings: Settings, files_digest: str, **more: str) -> str:
    return fingerprint(settings=essence(settings.evaluation), files=files_digest, **more)


def essence(part: Part) -> dict[str, Any]:
    """What of a part enters the hash.

    An argument at its constructor's default is left out, so a setting added later keeps old ids.
    """
    facts = {name: essence(v) if isinstance(v, Part) else v for name, v in part.changed_arguments().items()}
    sources = _user_sources(part)
    return facts | {"_target_": part.path} | ({"_source_": sources} if sources else {})


def sources_digest(parts: Iterable[Part]) -> str:
    """Of the user's own classes among the parts, so that reports can tell edits apart. Empty if none."""
    sources: list[str] = []
    for part in parts:
        inner = sources_digest(value for value in part.arguments.values() if isinstance(value, Part))
        sources += filter(None, [*_user_sources(part), inner])
    return fingerprint(sources=sources) if sources else ""


def folder_name(name: str, budget: str, tag: str, beta: float, seed: int, identity: str) -> str:
    """A readable prefix and the id, with nothing that Hydra's parser or a shell would trip on."""
    words = (name[:40], budget[:20], tag[:40], f"beta{beta:g}", f"seed{seed}", identity)
    return re.sub(r"[^A-Za-z0-9.-]+", "_", "_".join(filter(None, words))).lstrip(".-")


def _user_sources(part: Part) -> list[str]:
    """Digests of the files that define a user's class and its bases: helpers beside it matter too."""
    owners = part.target.__mro__ if isinstance(part.target, type) else (part.target,)
    modules = {inspect.getmodule(owner) for owner in owners}
    paths = [
        path
        for module in modules
        if module and module.__name__.partition(".")[0] not in _NOT_THE_USERS
        if (path := getattr(module, "__file__", None))
    ]
    # Line ends differ between checkouts of the same code.
    return sorted(hashlib.sha256(b"\n".join(Path(p).read_bytes().splitlines())).hexdigest() for p in paths)
