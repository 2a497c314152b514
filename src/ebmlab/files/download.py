"""Download a file from the first mirror that serves it with the right checksum."""

import hashlib
import socket
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path

from ebmlab.errors import MissingDataError
from ebmlab.files.atomic import replacing
from ebmlab.files.network import offline

TIMEOUT_SECONDS = 20


def matches(path: Path, checksum: str) -> bool:
    """Tell whether a file has the checksum `algorithm:hex`, in which `hex` may be only a prefix."""
    algorithm, expected = checksum.split(":")
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest().startswith(expected)


def download(target: Path, urls: Sequence[str], checksum: str) -> Path:
    """Return `target`. If it is missing, first download it from the first address that works."""
    if target.exists():
        return target
    if offline():
        raise _not_downloaded(target, urls, "EBMLAB_OFFLINE is set")
    failures = []
    for url in urls:
        try:
            with replacing(target) as draft:
                _retrieve(url, draft)
                if not matches(draft, checksum):
                    raise ValueError("wrong checksum")
            return target
        except (OSError, HTTPException, ValueError, RecursionError) as error:
            failures.append(f"{url}: {error}")
    raise _not_downloaded(target, urls, "; ".join(failures) or "no address is set")


def _not_downloaded(target: Path, urls: Sequence[str], cause: str) -> MissingDataError:
    source = f" from {urls[0]}" if urls else ""
    return MissingDataError(f"{target.name} was not downloaded ({cause}). Put it{source} at {target}.")


def _retrieve(url: str, path: Path) -> None:
    from torchvision.datasets.utils import download_url  # slow to import, and seldom needed

    # torchvision sets no timeout, so a firewall that drops packets would hang it.
    previous = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_SECONDS)
    try:
        download_url(url, path.parent, path.name)
    finally:
        socket.setdefaulttimeout(previous)
