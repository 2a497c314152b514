"""Load our optional C libraries through ctypes, and check that they match their sources.

The build embeds a hash of the C sources in each library. setup.py runs this file to compute that hash, so
the file may import only the standard library.
"""

import ctypes
import hashlib
import re
import warnings
from functools import cache
from importlib.util import find_spec
from pathlib import Path

# This matches a comment or a token. Only a token (a string, a word or a symbol) is captured.
_COMMENT_OR_TOKEN = re.compile(r'//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\])*"|\w+|\S)', re.DOTALL)
_PREPROCESSOR_LINE = re.compile(r"(?m)^(\s*#.*?)(\s*//.*)?$")


def source_digests(folder: Path) -> dict[Path, str]:
    """Hash each C file under `folder`, ignoring its comments and formatting."""
    digests = {}
    for path in sorted(folder.rglob("*.[ch]")):
        text = path.read_text("utf-8").replace("\\\n", "")
        # The line break that ends a preprocessor directive has a meaning, so mark it with tokens.
        text = _PREPROCESSOR_LINE.sub(r"\1 ;;", text)
        tokens = [token for token in _COMMENT_OR_TOKEN.findall(text) if token]
        digests[path] = hashlib.sha256(" ".join(tokens).encode()).hexdigest()[:12]
    return digests


def build_stamp(folder: Path) -> str:
    """Return the string that the build embeds in a library: the joined hashes of its C sources."""
    return "".join(source_digests(folder).values())


@cache
def is_stale(module: str) -> bool:
    """Tell whether the C sources have changed since the shared library `module` was built."""
    spec = find_spec(module)
    if spec is None or not spec.origin:
        return False
    library = Path(spec.origin)
    return f"ebmlab:{build_stamp(library.parent)}".encode() not in library.read_bytes()


@cache
def load_compiled(module: str) -> ctypes.CDLL | None:
    """Load a shared library, or return None if it was never built or its sources have changed since."""
    if is_stale(module):
        message = (
            f"the C code of {module} has changed since it was compiled, so the slower PyTorch code runs "
            "instead. Run `make install` to compile it again."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
    spec = find_spec(module)
    return ctypes.CDLL(spec.origin) if spec else None
