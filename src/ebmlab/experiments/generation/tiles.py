"""Many small images as one picture."""

import torch
from numpy.typing import NDArray
from torch import Tensor


def tile(images: Tensor, columns: int) -> NDArray:
    """`(n, channels, h, w)` uint8 images, row by row, with white gutters."""
    framed = torch.nn.functional.pad(images, (1, 1, 1, 1, 0, 0, 0, -len(images) % columns), value=255)
    _, channels, height, width = framed.shape
    sheet = framed.view(-1, columns, channels, height, width).permute(0, 3, 1, 4, 2)
    return sheet.reshape(-1, columns * width, channels).expand(-1, -1, 3).contiguous().numpy()
