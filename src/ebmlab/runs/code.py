"""Hash the code that a run depends on, which is every source file that its classes import.

A file's hash is that of its syntax tree, so comments, docstrings and formatting do not count.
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
from ebmlab.runs.libraries import versions_of
from ebmlab.store.records import LIBRARY_SUFFIX

Digests = dict[str, str]  # by file, as in `ebmlab/energies.py`

_TEST_HOOKS = " (test hooks)"
# These modules only store, report or find a device, so no result depends on them.
_BOOKKEEPING = {
    "ebmlab",
    "ebmlab.accel.cards",
    "ebmlab.accel.gpus",
    "ebmlab.errors",
    "ebmlab.files.atomic",
    "ebmlab.files.download",
    "ebmlab.files.network",
    "ebmlab.files.watching",
    "ebmlab.runs",
    "ebmlab.runs.code",
    "ebmlab.store.format1",
    "ebmlab.store.records",
    "ebmlab.training.tracebacks",
}
# These count as installed wherever they came from, such as a container or a build from source.
_FRAMEWORKS = {
    *("torch", "torchvision", "pytorch_lightning", "lightning", "numpy", "scipy", "sklearn"),
    *("hydra", "omegaconf"),
}
_IMPORTING = {"import_module", "__import__"}
_LOCATING = {"get_class", "get_method", "get_object", "instantiate", "locate", "spec_from_file_location"}
_C_LIBRARIES = {
    "ebmlab.sampling.native.library": "ebmlab.sampling.native._kernel",
    "ebmlab.fenchel_young.rank_one": "ebmlab.fenchel_young._rank_one_box",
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
    """Hash the modules and all that they import. An installed library is known by its version instead.

    Import the modules first. With `scoring`, hooks such as `test_step` count too.
    """
    for name in [name for name in sys.modules if name.startswith("ebmlab.")]:
        if spec := _spec(name):
            _text(spec)  # Read it now, before anyone can edit what this process has already loaded.
    sources, packages = _reached(modules)
    # A `validation_step` that calls `test_step` makes that training code.
    with_hooks = scoring or any(
        source.calls_scoring_hook for name, source in sources.items() if not name.startswith("ebmlab.")
    )
    found = {}
    for name, source in sources.items():
        spec = _spec(name)
        assert spec
        assert spec.origin
        file = Path(spec.origin)
        package = name if spec.submodule_search_locations else name.rpartition(".")[0]
        shown = Path(*package.split("."), file.name).as_posix()
        found[shown] = source.training
        if with_hooks and source.whole != source.training:
            found[shown + _TEST_HOOKS] = source.whole
        if library := _C_LIBRARIES.get(name):
            found |= _c_digests(library, file.parent)
    for package in packages:
        found |= {name + LIBRARY_SUFFIX: version for name, version in versions_of(package).items()}
    return dict(sorted(found.items()))


def is_current(recorded: Digests) -> bool:
    """Return whether a run's code and libraries are as its record says. This imports none of them."""
    files = (name.removesuffix(".py") for name in recorded if name.endswith(".py"))
    modules = [file.removesuffix("/__init__").replace("/", ".") for file in files]
    return bool(modules) and digests(modules) == recorded


def libraries_in(found: Digests) -> dict[str, str]:
    """Return the version of each library among the digests."""
    return {
        name.removesuffix(LIBRARY_SUFFIX): version
        for name, version in found.items()
        if name.endswith(LIBRARY_SUFFIX)
    }


def users_test_hooks(found: Digests) -> Digests:
    """Return the hashes that change when a user edits a hook such as `test_step`."""
    return {
        name: digest
        for name, digest in found.items()
        if name.endswith(_TEST_HOOKS) and not name.startswith("ebmlab/")
    }


def changed(before: Digests, after: Digests) -> list[str]:
    """Return the files that differ. One that is merely new or gone follows from an edit of another."""
    edited = [name for name in after if before.get(name, after[name]) != after[name]]
    return edited or sorted(before.keys() ^ after.keys())


def changed_sources(before: Digests, after: Digests) -> list[str]:
    """Return the source files and libraries that differ, or just "ebmlab" if the two share none."""
    return changed(before, after) if before.keys() & after.keys() else ["ebmlab"]


def combined(before: Digests, after: Digests) -> Digests:
    """Describe a run that one code began and another resumed. It equals neither, unless they are the same."""
    if before == after:
        return after
    result = {}
    for name in sorted(before.keys() | after.keys()):
        earlier, later = before.get(name, "none"), after.get(name, "none")
        result[name] = later if earlier.endswith(later) and "+" not in earlier else f"{earlier}+{later}"
    return result


def _reached(roots: Iterable[str]) -> tuple[dict[str, _Source], set[str]]:
    """Follow the imports from the `roots`. Return the source modules, and the installed packages."""
    sources: dict[str, _Source] = {}
    packages: set[str] = set()
    is_installed = cache(_is_installed)
    seen = set()
    waiting = [(name, "") for name in roots]
    while waiting:
        if (wanted := waiting.pop()) in seen:
            continue
        seen.add(wanted)
        module, name = wanted
        package = module.partition(".")[0]
        if is_installed(package):
            packages.add(package)
            continue
        if name:
            waiting.append((f"{module}.{name}", ""))  # The name may be that of a submodule.
        if module in _BOOKKEEPING or not (spec := _spec(module)) or not spec.origin:
            continue
        source = _parse(_text(spec), spec.parent or "")
        if package != "ebmlab":
            waiting += source.imports
            if "." in module:
                waiting.append((module.rpartition(".")[0], ""))
            if source.imports_by_value:
                waiting += [(other, "") for other in _neighbours(spec)]
        elif source.is_index:  # One experiment or energy does not depend on its neighbours.
            waiting += [(origin, taken) for origin, taken in source.imports if name in ("", "*", taken)]
            continue
        else:
            waiting += [imported for imported in source.imports if imported[0].startswith("ebmlab")]
            packages |= {origin.partition(".")[0] for origin, _ in source.imports} - {"ebmlab"}
        sources[module] = source
    return sources, packages


def _neighbours(spec: ModuleSpec) -> Iterator[str]:
    """Yield the modules beside and below one that imports a computed name, which could be any of them."""
    folder = Path(str(spec.origin)).parent
    for parent, names, files in os.walk(folder):
        names[:] = [
            name for name in names if name.isidentifier() and not Path(parent, name, "pyvenv.cfg").exists()
        ]
        package = [*filter(None, [spec.parent]), *Path(parent).relative_to(folder).parts]
        yield from (".".join([*package, file[:-3]]) for file in files if file.endswith(".py"))


def _spec(module: str) -> ModuleSpec | None:
    """Find where a module is, without running the packages above it."""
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
    """Return a module's source. For a loaded module that is the text first seen, despite later edits."""
    if (known := _loaded.get(spec.name)) and known[0] is spec:
        return known[1]
    text = Path(spec.origin).read_bytes() if spec.origin else b""
    if spec.name in sys.modules:
        _loaded[spec.name] = spec, text
    return text


def _is_installed(package: str) -> bool:
    """Return whether a package is Python's or from an index. One from a path or from git is the user's."""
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
    """Return the top-level names in site-packages that pip installed from a path or from git."""
    tops: set[str] = set()
    for origin in site.glob("*.dist-info/direct_url.json"):
        with suppress(OSError):
            if "conda" not in origin.with_name("INSTALLER").read_text(
                "utf-8"
            ):  # conda keeps its builder's path.
                rows = csv.reader(origin.with_name("RECORD").read_text("utf-8").splitlines())
                tops |= {row[0].partition("/")[0] for row in rows if row}
    return tops


@cache
def _c_digests(library: str, folder: Path) -> Digests:
    package = Path(*library.split(".")[:-1])
    found = {(package / path.relative_to(folder)).as_posix(): d for path, d in source_digests(folder).items()}
    # Until the library is built again PyTorch runs in its place, so the result is not that of the edited C.
    return found | ({f"{library} (not rebuilt)": "stale"} if is_stale(library) else {})


@cache
def _parse(text: bytes, package: str) -> _Source:
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):  # a compiled module, or one that would fail if it were imported
        return _Source(_digest(text), _digest(text), False, (), False, False)
    imports = []
    by_value = False
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(alias.name, "") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                module = resolve_name("." * node.level + (node.module or ""), package)
                imports += [(module, alias.name) for alias in node.names]
        elif isinstance(node, ast.Call) and _name(node.func) in _IMPORTING | _LOCATING:
            named = getattr(node.args[0], "value", None) if node.args else None
            if _name(node.func) in _IMPORTING and isinstance(named, str) and not named.startswith("."):
                imports.append((named, ""))
            else:
                by_value = True
    is_index = all(map(_only_exports, _statements(tree, True)))
    whole = _digest(_outline(tree, True).encode())
    has_hooks = re.search(_SCORING_HOOK.pattern.encode(), text)
    training = _digest(_outline(tree, False).encode()) if has_hooks else whole
    calls_hook = bool(has_hooks) and _uses_scoring_hook(tree)
    return _Source(whole, training, calls_hook, tuple(imports), by_value, is_index)


def _only_exports(statement: ast.stmt) -> bool:
    """Return whether a module's statement only offers a name, either at once or on first use."""
    if isinstance(statement, ast.Assign):
        return _name(statement.targets[0]) == "__all__"
    if isinstance(statement, ast.If):
        return _name(statement.test) == "TYPE_CHECKING"
    return isinstance(statement, ast.ImportFrom) or getattr(statement, "name", "") == "__getattr__"


def _uses_scoring_hook(node: ast.AST) -> bool:
    """Return whether any code outside the scoring hooks refers to one of them."""
    if isinstance(node, ast.Attribute | ast.Name) and _SCORING_HOOK.fullmatch(_name(node)):
        return isinstance(node.ctx, ast.Load)
    children = _statements(node, False) if isinstance(node, ast.ClassDef) else ast.iter_child_nodes(node)
    return any(map(_uses_scoring_hook, children))


def _outline(node: object, scoring: bool) -> str:
    """Dump the tree without its empty fields, which differ between versions of Python."""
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
    """Return the node's body without docstrings, and with or without the methods that only score."""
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
