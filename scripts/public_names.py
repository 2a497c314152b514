"""List what ebmlab promises to keep. Run it to pin new names and rewrite docs/reference.md.

It refuses if a pinned name has gone, or can no longer be called as before.
"""

import importlib
import inspect
import json
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

import ebmlab
from ebmlab.cli.parser import parsers
from ebmlab.runs.config import compose, plain, search_path
from ebmlab.store.manifests import Study

Names = dict[str, list[str]]  # each name, with its parameters, keys or flags

ROOT = Path(__file__).parents[1]
PINS, REFERENCE = ROOT / "tests/manual/public_names.json", ROOT / "docs/reference.md"
GUIDES = {
    "energies": "library.md",
    "unet": "stable.md",
    "sampling": "library.md",
    "losses": "library.md",
    "diversity": "library.md",
    "metrics": "samples.md#in-python",
    "bounds": "bounds.md",
    "fenchel_young": "fenchel-young.md",
    "learners": "fenchel-young.md#training-a-grid",
    "estimators": "fenchel-young.md#the-scikit-learn-classifier",
    "continual": "continual.md#as-a-library",
    "data": "data-files.md",
    "control": "data-files.md#rollouts",
    "errors": "runs.md#settings",
}


def public_names() -> Names:
    return dict(sorted([*_library(), *_configs(), *_commands()]))


def breaks(pinned: Names, today: Names) -> list[str]:
    """What a program that relies on `pinned` would trip on."""
    found = []
    for name, old in pinned.items():
        if (new := today.get(name)) is None:
            found.append(f"{name} is gone")
        elif lost := [part for part in old if part not in new]:
            found.append(f"{name} has lost or changed {lost[0]}")
        elif name.startswith("ebmlab.") and not _only_optional_parameters_follow(old, new):
            found.append(f"{name} must keep its parameters' order, and new ones need defaults")
    return found


def reference() -> str:
    lines = [
        "# Library reference\n",
        "Every public name, with its signature; `help()` describes each. The library is plain PyTorch.",
        "Beside it are [`ebmlab.load`](models.md), [`runs_table`](runs.md) and [`verdict`](reports.md).",
    ]
    for package, guide in GUIDES.items():
        lines += [f"\n## `ebmlab.{package}`\n", f"[Guide]({guide})\n"]
        lines += [f"- **`{name}`**`({', '.join(_parameters(member))})`" for name, member in _members(package)]
    return "\n".join(lines) + "\n"


def _only_optional_parameters_follow(old: list[str], new: list[str]) -> bool:
    old_positional = old[: old.index("*")] if "*" in old else old
    added = (part for part in new if part not in old and not part.startswith("*"))
    return new[: len(old_positional)] == old_positional and all("=" in part for part in added)


def _members(package: str) -> Iterator[tuple[str, Any]]:
    module = importlib.import_module(f"ebmlab.{package}")
    return ((name, getattr(module, name)) for name in module.__all__)


def _parameters(member: Any) -> list[str]:
    if hasattr(member, "_fields"):
        return list(member._fields)
    if isinstance(member, type) and not member.__init__.__qualname__.startswith(_our_classes(member)):
        return []  # an exception, a protocol or a module with no settings
    parts: list[str] = []
    for parameter in inspect.signature(member).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        parts.append(re.sub(r"\('http.*", "...", str(parameter.replace(annotation=parameter.empty))))
    return [part for part in parts if part != "self"]


def _our_classes(member: type) -> tuple[str, ...]:
    return tuple(f"{base.__name__}." for base in member.__mro__ if base.__module__.startswith("ebmlab"))


def _library() -> Iterator[tuple[str, list[str]]]:
    """Exported names, with `__call__` and the methods that the manual names, or once did."""
    manual = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md") if page != REFERENCE)
    named = {"__call__", "forward", *re.findall(r"[`.]([a-z]\w+)[`(]", manual)}
    pinned = json.loads(PINS.read_text("utf-8"))
    yield from ((f"ebmlab.{name}", _parameters(getattr(ebmlab, name))) for name in ebmlab.__all__)
    for package in GUIDES:
        for name, member in _members(package):
            yield (path := f"ebmlab.{package}.{name}"), _parameters(member)
            for method, function in inspect.getmembers(member, inspect.isfunction):
                if (method in named or f"{path}.{method}" in pinned) and function.__module__.startswith(
                    "ebmlab"
                ):
                    yield f"{path}.{method}", _parameters(function)


def _configs() -> Iterator[tuple[str, list[str]]]:
    for path in ROOT.glob("configs/**/*.yaml"):
        name = path.relative_to(ROOT / "configs").with_suffix("").as_posix()
        if name.startswith("study/") and name.count("/") == 1:
            yield f"make reproduce-{path.stem}", []
        elif name.startswith("experiment/"):
            yield from _experiment(path.stem)
        elif not name.startswith(("study/", "module/", "pairing/")):  # those show in an experiment's keys
            yield f"option {name}", sorted(_keys(yaml.safe_load(path.read_text("utf-8")) or {}))
    schema = Study.model_json_schema()
    for name, model in {"Study": schema, **schema["$defs"]}.items():
        yield f"study schema {name}", sorted(model["properties"])


def _experiment(name: str) -> Iterator[tuple[str, list[str]]]:
    """Its own keys, and those of `data=file` with it."""
    with search_path(None):
        usual, own = (plain(compose([f"experiment={name}", *more]), False) for more in ([], ["data=file"]))
    yield (
        f"option experiment/{name}",
        sorted(_keys({key: usual.get(key, {}) for key in ("experiment", "evaluation")})),
    )
    yield f"option data/file with experiment={name}", sorted(_keys(own["data"]))


def _keys(node: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in node.items():
        if key in ("defaults", "hydra"):
            continue
        if isinstance(value, Mapping):
            yield from _keys(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={value}" if key == "_target_" else f"{prefix}{key}"


def _commands() -> Iterator[tuple[str, list[str]]]:
    for name, parser in parsers()[1].items():
        yield f"command {name}", [flag for action in parser._actions for flag in action.option_strings]
    makefile = (ROOT / "Makefile").read_text("utf-8")
    rules = re.findall(r"(?m)^([a-z][\w -]*):", makefile)
    yield (
        "make",
        [target for rule in rules for target in rule.split()] + re.findall(r"(?m)^(\w+) \?=", makefile),
    )


if __name__ == "__main__":
    names = public_names()
    if broken := breaks(json.loads(PINS.read_text("utf-8")), names):
        sys.exit("\n".join(broken))
    entries = (f" {json.dumps(name)}: {json.dumps(parts)}" for name, parts in names.items())
    PINS.write_text("{\n" + ",\n".join(entries) + "\n}\n", "utf-8")
    REFERENCE.write_text(reference(), "utf-8")
