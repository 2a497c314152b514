"""Our optional C code, called through ctypes. The build reads this file too, so it imports only Python's."""

import ctypes
import hashlib
import re
import warnings
from functools import cache
from importlib.util import find_spec
from pathlib import Path

_TOKEN = re.compile(r'//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\])*"|\w+|\S)', re.DOTALL)


def source_digests(folder: Path) -> dict[Path, str]:
    """Of each C file below a package's folder, without its comments and formatting."""
    digests = {}
    for path in sorted(folder.rglob("*.[ch]")):
        text = path.read_text("utf-8").replace("\\\n", "")
        # A directive ends with its line, which is then more than formatting.
        text = re.sub(r"(?m)^(\s*#.*?)(\s*//.*)?$", r"\1 ;;", text)
        tokens = " ".join(filter(None, _TOKEN.findall(text)))
        digests[path] = hashlib.sha256(tokens.encode()).hexdigest()[:12]
    return digests


def build_stamp(folder: Path) -> str:
    """What a library says of the sources that it was built from."""
    return "".join(source_digests(folder).values())


@cache
def is_stale(module: str) -> bool:
    """Whether the shared library was built from other sources than those beside it."""
    if not (spec := find_spec(module)) or not spec.origin:
        return False
    built = Path(spec.origin)
    return f"ebmlab:{build_stamp(built.parent)}".encode() not in built.read_bytes()


@cache
def load_compiled(module: str) -> ctypes.CDLL | None:
    """The shared library, or None if the install had no compiler or the sources have changed since."""
    if is_stale(module):
        message = f"the C code of {module} has changed, so PyTorch takes its place until `make install`"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
    spec = find_spec(module)
    return ctypes.CDLL(spec.origin) if spec else None
