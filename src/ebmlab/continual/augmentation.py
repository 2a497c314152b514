"""Crop and flip a batch of images at random.

Drawing and applying are separate, so that the random numbers can be drawn on the CPU ahead of their step.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ebmlab.randomness import stream

PADDING = 4


def draw_crops(count: int, seed: int, step: int) -> Tensor:
    """Draw a crop for each of `count` images, as an int64 tensor of shape `(3, count)`.

    Its rows hold each crop's top, its left, and 1 if it is to be flipped, which has probability one half.
    """
    generator = stream(seed, "augmentation", step)
    corners = torch.randint(2 * PADDING + 1, (2, count), generator=generator)
    flips = torch.rand(1, count, generator=generator) < 0.5
    return torch.cat([corners, flips])


def crop_and_flip(images: Tensor, crops: Tensor, symmetric: bool = False) -> Tensor:
    """Pad images by 4 pixels on each side, crop them back to their size, and flip some of them.

    Args:
        images: A tensor of shape `(B, H, W, C)`.
        crops: The `(3, B)` result of `draw_crops`, on the images' device.
        symmetric: Whether to pad with a mirror image of the border instead of with black.

    Returns:
        The augmented images, of the same shape and type.
    """
    count, height, width, _ = images.shape
    device = images.device
    if symmetric:
        padded = images[:, _mirrored_indices(height, device)][:, :, _mirrored_indices(width, device)]
    else:
        padded = functional.pad(images, (0, 0, PADDING, PADDING, PADDING, PADDING))

    # This is a view of every possible crop, indexed as [image, top, left, row, column, channel].
    windows = padded.unfold(1, height, 1).unfold(2, width, 1).permute(0, 1, 2, 4, 5, 3)
    tops, lefts, flips = crops
    cropped = windows[torch.arange(count, device=device), tops, lefts]
    is_flipped = flips.bool()
    if not cropped.is_cpu:
        # Indexing by a mask would make the CPU wait for the accelerator.
        return torch.where(is_flipped[:, None, None, None], cropped.flip(2), cropped)
    cropped[is_flipped] = cropped[is_flipped].flip(2)
    return cropped


def _mirrored_indices(size: int, device: torch.device) -> Tensor:
    """Return the indices that pad an axis of length `size` as NumPy's "symmetric" mode does."""
    positions = torch.arange(-PADDING, size + PADDING, device=device) % (2 * size)
    return torch.minimum(positions, 2 * size - 1 - positions)
