"""How well an energy tells real images from images that are not from their distribution."""

from collections.abc import Callable

import torch
from numpy.typing import ArrayLike
from torch import Generator, Tensor

from ebmlab.errors import InputError
from ebmlab.metrics.features import as_float64


def auroc(inliers: ArrayLike | Tensor, outliers: ArrayLike | Tensor) -> float:
    """The chance that an outlier has a higher energy than an inlier, given both sets of energies.

    A tie counts as half. It is the area under the ROC curve: 1 is perfect, and 0.5 is guessing.
    """
    low, high = as_float64(inliers), as_float64(outliers)
    if any(energies.ndim != 1 or not len(energies) or energies.isnan().any() for energies in (low, high)):
        raise InputError("need two non-empty vectors of energies, with no NaN")
    low, high = low.sort().values, high.contiguous()
    below, not_above = (int(torch.searchsorted(low, high, side=side).sum()) for side in ("left", "right"))
    return (below + not_above) / (2 * len(low) * len(high))


def _noise(images: Tensor, generator: Generator) -> Tensor:
    return torch.randint(256, images.shape, generator=generator, dtype=torch.uint8)


def _scrambled(images: Tensor, generator: Generator) -> Tensor:
    pixels = images.flatten(2)
    return pixels[..., torch.randperm(pixels.shape[2], generator=generator)].reshape(images.shape)


# Each makes outliers from `(n, channels, height, width)` uint8 images.
OUTLIERS: dict[str, Callable[[Tensor, Generator], Tensor]] = {
    "noise": _noise,
    "scrambled": _scrambled,
    "inverted": lambda images, _: 255 - images,
    "upside_down": lambda images, _: images.flip(2),
    "mirrored": lambda images, _: images.flip(3),
}
