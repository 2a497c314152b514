"""Set and restore whether float32 products may round to TF32.

PyTorch has two sets of switches: the older `allow_tf32` and `set_float32_matmul_precision`, and the newer
`fp32_precision`. Reading an older one raises an error while the two disagree. Lightning reads the older
ones and a user may set either, so both are kept in step here.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

_backends: Any = torch.backends  # Its type stubs lack most of the switches.
# Each has an `fp32_precision`. With "none" it follows a more general one, which comes before it here.
_SWITCHES = (
    _backends,
    _backends.cudnn,
    _backends.cudnn.conv,
    _backends.cudnn.rnn,
    _backends.cuda.matmul,
    _backends.mkldnn.matmul,
)


@dataclass(frozen=True)
class _Settings:
    matmul_precision: str
    cudnn_allows_tf32: bool
    precisions: tuple[str, ...]  # one for each of `_SWITCHES`


def allow_tf32(allowed: bool) -> None:
    """Allow or forbid TF32 in CUDA's matrix products, convolutions and recurrent layers."""
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    _backends.cudnn.allow_tf32 = allowed
    # When it forbids TF32, the older switch leaves these two to follow a general one, which may allow it.
    for switch in (_backends.cudnn.conv, _backends.cudnn.rnn):
        switch.fp32_precision = "tf32" if allowed else "ieee"


@contextmanager
def restoring_tf32() -> Iterator[None]:
    """Put both sets of switches back as they were when the block ends."""
    before = _read()
    try:
        yield
    finally:
        if _read() != before:
            _restore(before)


def _read() -> _Settings:
    # An older switch raises after only the newer ones were set, and then it still has its default.
    matmul_precision = "highest"
    cudnn_allows_tf32 = True
    with suppress(RuntimeError):
        matmul_precision = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        cudnn_allows_tf32 = _backends.cudnn.allow_tf32
    precisions = tuple(switch.fp32_precision for switch in _SWITCHES)
    return _Settings(matmul_precision, cudnn_allows_tf32, precisions)


def _restore(settings: _Settings) -> None:
    # The older switches go first, because they also write the newer ones.
    torch.set_float32_matmul_precision(settings.matmul_precision)
    _backends.cudnn.allow_tf32 = settings.cudnn_allows_tf32
    for switch, precision in zip(_SWITCHES, settings.precisions, strict=True):
        switch.fp32_precision = "none"  # Where following the general switch gives the value, keep to that.
        if switch.fp32_precision != precision:
            switch.fp32_precision = precision
