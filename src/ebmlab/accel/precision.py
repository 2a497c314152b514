"""Choose and apply the precision of work that tolerates bfloat16, such as a frozen network's features."""

from typing import Literal

import torch

from ebmlab.errors import InputError

Precision = Literal["auto", "float32", "bfloat16"]


def resolve_precision(precision: str) -> Literal["float32", "bfloat16"]:
    """Replace `auto` by bfloat16 if the work will run on a processor that has instructions for it.

    Without those instructions bfloat16 is emulated, which is slower than float32. A machine with a CUDA card
    keeps float32, because its processor says nothing about the card.
    """
    if precision == "auto":
        is_faster = torch.cpu._is_avx512_bf16_supported() and not torch.cuda.device_count()
        return "bfloat16" if is_faster else "float32"
    if precision == "bfloat16":
        return "bfloat16"
    if precision == "float32":
        return "float32"
    raise InputError(f"precision must be auto, float32 or bfloat16, not {precision!r}")


def computing_in(precision: str, device: torch.device) -> torch.autocast:
    """Return a context in which a network computes in this precision, whatever autocast is set outside it."""
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16")
