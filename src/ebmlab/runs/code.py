"""The code that a run depends on: every source file that its classes import, ours and the user's.

A digest is of the syntax tree, so comments, docstrings and formatting are free.
"""

import ast
import csv
import hashlib
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

from ebmlab.accel.compiled import is_stale, source_digests

Digests = dict[str, str]  # by file, as in `ebmlab/energies.py`

# They store and tell, and compute nothing.
_BOOKKEEPING = {
    "ebmlab",
    *(f"ebmlab.{name}" for name in ("errors", "files.atomic", "files.network", "store.records")),
}
# However they were installed, as in a container or from source.
_FRAMEWORKS = {"torch", "torchvision", "pytorch_lightning", "numpy", "scipy", "sklearn", "hydra", "omegaconf"}
_IMPORTING = {"import_module", "__import__"}
_LOCATING = {"get_class", "get_method", "get_object", "instantiate", "locate", "spec_from_file_location"}
_C_LIBRARIES = {
    "ebmlab.sampling.native.library": "ebmlab.sampling.native._kernel",
    "ebmlab.fenchel_young.solvers": "ebmlab.fenchel_young._rank_one_box",
    "ebmlab.continual.pooling": "ebmlab.continual._pooling",
}
# Lightning calls these only after training.
_SCORING_HOOK = re.compile(r"(test|predict)_(step|dataloader)|on_(test|predict)_(epoch_|batch_)?(start|end)")
_DEFINITIONS = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_loaded: dict[str, tuple[ModuleSpec, bytes]] = {}


@dataclass(frozen=True)
class _Source:
    whole: str
    training: str  # without the scoring hooks
    calls_scoring_hook: bool
    imports: tuple[tuple[str, str], ...]  # each module, with a name taken from it or ""
    imports_by_value: bool  # as in `import_module(name)`
    is_index: bool  # it only imports names, for others to take


def digests(modules: Iterable[str], scoring: bool = False) -> Digests:
    """Of the modules and all that they import, but for installed packages. Import them first."""
    for name in [name for name in sys.modules if name.startswith("ebmlab.")]:
        if spec := _spec(name):  # before anyone can edit what this process has already loaded
            _text(spec)
    sources = dict(_reached(modules))
    # A `validation_step` that calls `test_step` makes that training code.
    hooks = scoring or any(s.calls_scoring_hook and not n.startswith("ebmlab.") for n, s in sources.items())
    found = {}
    for name, source in sources.items():
        spec = _spec(name)
        assert spec
        assert spec.origin
        file = Path(spec.origin)
        inside = name if spec.submodule_search_locations else name.rpartition(".")[0]
        found[shown := Path(*inside.split("."), file.name).as_posix()] = source.training
        if hooks and source.whole != source.training:
            found[f"{shown} (test hooks)"] = source.whole
        if library := _C_LIBRARIES.get(name):
            found |= _c_digests(library, file.parent)
    return dict(sorted(found.items()))


def changed(before: Digests, after: Digests) -> list[str]:
    """The files that differ. One that is merely new or gone follows from an edit of another."""
    edited = [name for name in after if before.get(name, after[name]) != after[name]]
    return edited or sorted(before.keys() ^ after.keys())


def combined(before: Digests, after: Digests) -> Digests:
    """Of a run that one code began and another went on with. It equals neither, unless they are the same."""
    if before == after:
        return after
    return before | {
        name: digest if before.get(name, "").endswith(digest) else f"{before.get(name, 'none')}+{digest}"
        for name, digest in after.items()
    }


def _reached(roots: Iterable[str]) -> Iterator[tuple[str, _Source]]:
    seen, waiting, is_installed = set(), [(name, "") for name in roots], cache(_is_installed)
    while waiting:
        if (wanted := waiting.pop()) in seen:
            continue
        seen.add(wanted)
        module, name = wanted
        ours = module.partition(".")[0] == "ebmlab"
        if is_installed(module.partition(".")[0]):
            continue
        waiting += [(f"{module}.{name}", "")] if name else []  # it may be a submodule
        if module in _BOOKKEEPING or not (spec := _spec(module)) or not spec.origin:
            continue
        source = _parse(_text(spec), spec.parent or "")
        if ours and source.is_index:  # one experiment or energy does not depend on its neighbours
            waiting += [(origin, taken) for origin, taken in source.imports if name in ("", "*", taken)]
            continue
        if ours:  # what else it imports is a dependency
            waiting += [imported for imported in source.imports if imported[0].startswith("ebmlab")]
        else:
            waiting += source.imports
            waiting += [(module.rpartition(".")[0], "")] * ("." in module)
            waiting += [(other, "") for other in _neighbours(spec)] if source.imports_by_value else []
        yield module, source


def _neighbours(spec: ModuleSpec) -> Iterator[str]:
    """Which module a computed name stands for is not known, so all beside and below its importer count."""
    folder = Path(str(spec.origin)).parent
    for parent, names, files in os.walk(folder):
        names[:] = [
            name for name in names if name.isidentifier() and not Path(parent, name, "pyvenv.cfg").exists()
        ]
        package = [*filter(None, [spec.parent]), *Path(parent).relative_to(folder).parts]
        yield from (".".join([*package, file[:-3]]) for file in files if file.endswith(".py"))


def _spec(module: str) -> ModuleSpec | None:
    """Where a module is, without running the packages above it."""
    if loaded := getattr(sys.modules.get(module), "__spec__", None):
        return loaded if loaded.has_location or loaded.submodule_search_locations else None
    parent = module.rpartition(".")[0]
    if not parent:
        with suppress(ImportError, ValueError):
            return find_spec(module)
    elif (above := _spec(parent)) and above.submodule_search_locations:
        with suppress(KeyError):  # a folder with no __init__.py, whose own parent is not loaded
            return PathFinder.find_spec(module, list(above.submodule_search_locations))
        folders = [str(Path(top, module.rpartition(".")[2])) for top in above.submodule_search_locations]
        (spec := ModuleSpec(module, None)).submodule_search_locations = folders
        return spec
    return None


def _text(spec: ModuleSpec) -> bytes:
    """A loaded module runs as it was when first seen, whatever has happened to its file since."""
    if (known := _loaded.get(spec.name)) and known[0] is spec:
        return known[1]
    text = Path(spec.origin).read_bytes() if spec.origin else b""
    if spec.name in sys.modules:
        _loaded[spec.name] = spec, text
    return text


def _is_installed(package: str) -> bool:
    """Whether it is Python's or from an index. One that pip took from a path or from git is the user's."""
    if package == "ebmlab":
        return False
    if package in _FRAMEWORKS or not (spec := _spec(package)) or spec.origin in ("built-in", "frozen"):
        return True
    place = Path(spec.origin or next(iter(spec.submodule_search_locations or [""])))
    if site := next((p for p in place.parents if p.name in ("site-packages", "dist-packages")), None):
        return place.relative_to(site).parts[0] not in _installed_directly(site)
    return place.is_relative_to(sysconfig.get_path("stdlib"))


@cache
def _installed_directly(site: Path) -> set[str]:
    tops: set[str] = set()
    for origin in site.glob("*.dist-info/direct_url.json"):
        with suppress(OSError):
            if "conda" not in origin.with_name("INSTALLER").read_text("utf-8"):  # which keeps its builder's
                rows = csv.reader(origin.with_name("RECORD").read_text("utf-8").splitlines())
                tops |= {row[0].partition("/")[0] for row in rows if row}
    return tops


@cache
def _c_digests(library: str, folder: Path) -> Digests:
    package = Path(*library.split(".")[:-1])
    found = {(package / path.relative_to(folder)).as_posix(): d for path, d in source_digests(folder).items()}
    # Until it is built again, PyTorch runs in its place, and that is no result of the edited C.
    return found | ({f"{library} (not rebuilt)": "stale"} if is_stale(library) else {})


@cache
def _parse(text: bytes, package: str) -> _Source:
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):  # a compiled module, or one that would fail if it were imported
        return _Source(_digest(text), _digest(text), False, (), False, False)
    imports, by_value, calls_hook = [], False, False
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(alias.name, "") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                module = resolve_name("." * node.level + (node.module or ""), package)
                imports += [(module, alias.name) for alias in node.names]
        elif isinstance(node, ast.Call) and _name(node.func) in _IMPORTING | _LOCATING:
            named = getattr(node.args[0], "value", None) if node.args else None
            known = _name(node.func) in _IMPORTING and isinstance(named, str) and not named.startswith(".")
            imports, by_value = imports + [(str(named), "")] * known, by_value or not known
        elif isinstance(node, ast.Attribute | ast.Name):
            calls_hook = calls_hook or bool(_SCORING_HOOK.fullmatch(_name(node)))
    statements = [node for node in _statements(tree, True) if not isinstance(node, ast.ImportFrom)]
    is_index = all(
        isinstance(node, ast.Assign) and _name(node.targets[0]) == "__all__" for node in statements
    )
    whole = _digest(_outline(tree, True).encode())
    has_hooks = re.search(_SCORING_HOOK.pattern.encode(), text)
    training = _digest(_outline(tree, False).encode()) if has_hooks else whole
    return _Source(whole, training, calls_hook, tuple(imports), by_value, is_index)


def _outline(node: object, scoring: bool) -> str:
    """Like `ast.dump`, but without the empty fields, which differ between versions of Python."""
    if isinstance(node, list):
        return f"[{','.join(_outline(item, scoring) for item in node)}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = dict(ast.iter_fields(node))
    if isinstance(node, _DEFINITIONS):
        fields["body"] = _statements(node, scoring)
    kept = (f"{name}={_outline(value, scoring)}" for name, value in fields.items() if value not in (None, []))
    return f"{type(node).__name__}({','.join(kept)})"


def _statements(node: ast.AST, scoring: bool) -> list[ast.stmt]:
    """Its body without docstrings, and with or without the methods that only score."""
    return [
        statement
        for statement in node.body  # type: ignore[attr-defined]
        if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant))
        if scoring
        or not (isinstance(node, ast.ClassDef) and _SCORING_HOOK.fullmatch(getattr(statement, "name", "")))
    ]


def _name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
