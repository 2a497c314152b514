"""From stored uint8 images to an energy's input, a batch at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

PADDING = 4


def crop_and_flip(images: Tensor, generator: torch.Generator, symmetric: bool = False) -> Tensor:
    """Pad `(B, H, W, C)` images by 4 pixels, crop each at random to its size, and mirror half of them.

    The padding is black, or with `symmetric` a mirror image of the border.
    """
    count, height, width, _ = images.shape
    if symmetric:
        padded = images[:, _mirrored(height)][:, :, _mirrored(width)]
    else:
        padded = functional.pad(images, (0, 0, PADDING, PADDING, PADDING, PADDING))
    top, left = torch.randint(2 * PADDING + 1, (2, count), generator=generator)
    flip = torch.rand(count, generator=generator) < 0.5
    windows = padded.unfold(1, height, 1).unfold(2, width, 1).permute(0, 1, 2, 4, 5, 3)
    crops = windows[torch.arange(count), top, left]
    crops[flip] = crops[flip].flip(2)
    return crops


def _mirrored(size: int) -> Tensor:
    positions = torch.arange(-PADDING, size + PADDING) % (2 * size)
    return torch.minimum(positions, 2 * size - 1 - positions)


def to_unit_range(images: Tensor) -> Tensor:
    """uint8 `(B, H, W, C)` to float `(B, C, H, W)` in [0, 1], still stored channels last."""
    return images.permute(0, 3, 1, 2) / 255


class Standardise(nn.Module):
    """Subtract fixed RGB means and divide by fixed deviations. Grey images come out with three channels."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: Sequence[float], deviation: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1), persistent=False)
        self.register_buffer("deviation", torch.tensor(deviation).view(3, 1, 1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.deviation).contiguous(memory_format=torch.channels_last)
