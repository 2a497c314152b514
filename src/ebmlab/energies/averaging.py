"""Exponential averaging of a module's weights."""

import torch
from torch import nn


@torch.no_grad()
def average_into(average: nn.Module, module: nn.Module, decay: float) -> None:
    """average <- decay * average + (1 - decay) * module. Buffers are copied, and decay 0 is a plain copy."""
    for old, new in zip(average.parameters(), module.parameters(), strict=True):
        old.lerp_(new, 1 - decay)
    for old_buffer, new_buffer in zip(average.buffers(), module.buffers(), strict=True):
        old_buffer.copy_(new_buffer)
