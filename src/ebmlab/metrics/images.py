"""Scores of generated images, and of an energy on real ones."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Generator, Tensor
from torch.nn.functional import softplus

from ebmlab.data.images import to_pixels
from ebmlab.energies import one_per_row
from ebmlab.errors import InputError
from ebmlab.files.arrays import digest
from ebmlab.files.atomic import replacing
from ebmlab.metrics.distances import Moments, as_float64, nearest
from ebmlab.metrics.extractors import DigitClassifier, Extractor

LEVELS = 256
NEIGHBOURS = 10
HELD_OUT_QUANTILE = 0.01
SURE_COPY = 1 / 3  # whatever the held-out images say, as some may be duplicates of training images
SIGNIFICANCE = 1e-3


def cached_features(images: Tensor, extractor: Extractor, cache_dir: Path, device: torch.device) -> Tensor:
    """The features of real images, kept under the digests of the images and the weights."""
    name = re.sub(r"\W+", "_", extractor.name)[-40:]  # two extractors may read one network at two layers
    path = cache_dir / f"{name}-{extractor.weights_digest[:16]}-{digest(images)}.npy"
    try:
        with path.open("rb") as file:
            return torch.from_numpy(np.lib.format.read_array(file))
    except (OSError, ValueError):
        features = extractor(images, device)
    with replacing(path) as draft, draft.open("wb") as output:
        np.save(output, features.numpy())
    return features


def cached_moments(images: Tensor, extractor: Extractor, cache_dir: Path, device: torch.device) -> Moments:
    return Moments.of(cached_features(images, extractor, cache_dir, device))


@torch.no_grad()
def digit_histogram(images: Tensor) -> Tensor:
    """The share of `(n, 1, 28, 28)` uint8 images that the shipped classifier takes for each digit, 0 to 9.

    It names a digit for any image, even for noise.
    """
    if images.dtype != torch.uint8 or images.shape[1:] != (1, 28, 28) or not len(images):
        raise InputError(f"images must be (n, 1, 28, 28) uint8, not {tuple(images.shape)} {images.dtype}")
    classifier = DigitClassifier.trained()
    digits = torch.cat([classifier(to_pixels(batch.cpu())).argmax(1) for batch in images.split(256)])
    return digits.bincount(minlength=10).double() / len(images)


def discrimination_log_loss(real: Tensor, generated: Tensor) -> float:
    """The log loss, in nats, of calling an image real with probability sigmoid(-E), given both energies.

    The two classes weigh the same, so equal energies near zero give ln 2. It is no likelihood.
    """
    return float(softplus(one_per_row(real)).mean() + softplus(-one_per_row(generated)).mean()) / 2


def relative_variety(generated: Tensor, real: Tensor) -> float:
    """The samples' mean per-pixel standard deviation over the real images'. Identical samples give 0."""
    return float(generated.float().std(0).mean() / real.float().std(0).mean())


@dataclass(frozen=True)
class Copying:
    """What `check_copying` found."""

    share: float  # of the generated images that count as copies
    held_out_share: float  # the same for real images that were not trained on: about 0.01
    distance_ratio: float  # the mean distance to the nearest training image, over the held-out images'
    flagged: bool  # whether `share` is above `held_out_share` by more than chance
    closeness: Tensor  # (n,): each image's distance to its nearest training image, over its tenth nearest
    neighbours: Tensor  # (n, 10): the rows of those training images, the nearest first


def check_copying(generated: Tensor, held_out: Tensor, train: Tensor) -> Copying:
    """Compare three sets of images of one shape and range, by Euclidean distance between pixels.

    A blurred or nearly empty image is near to many training images, but a copy is near to one. So
    an image counts as a copy if its `closeness` is below that of 99% of the held-out images, or a third.
    """
    from scipy.stats import fisher_exact  # slow to import

    shapes = [tuple(images.shape) for images in (generated, held_out, train)]
    if len({shape[1:] for shape in shapes}) > 1 or any(len(shape) < 2 or shape[0] < 2 for shape in shapes):
        raise InputError(f"need three sets of two or more images of one shape, not {shapes}")
    queries = torch.cat([generated, held_out])
    if train.dtype == torch.uint8:
        queries = queries.float()
    else:  # the search multiplies, so an offset would drown the differences
        queries, train = queries.double() - train[0], train.double().sub(train[0])
    distances, rows = nearest(queries, train, NEIGHBOURS)
    sizes, tiny = [len(generated), len(held_out)], torch.finfo().tiny
    closeness, usual = (distances[:, 0] / distances[:, -1].clamp(min=tiny)).split(sizes)
    limit = usual.quantile(HELD_OUT_QUANTILE, interpolation="lower").clamp(min=SURE_COPY)
    copies = [int((values < limit).sum()) for values in (closeness, usual)]
    table = [[count, size - count] for count, size in zip(copies, sizes, strict=True)]
    ours, theirs = (float(values.mean()) for values in distances[:, 0].split(sizes))
    return Copying(
        share=copies[0] / sizes[0],
        held_out_share=copies[1] / sizes[1],
        distance_ratio=ours / max(theirs, tiny),
        flagged=bool(fisher_exact(table, alternative="greater").pvalue < SIGNIFICANCE),
        closeness=closeness,
        neighbours=rows[: len(generated)],
    )


def auroc(inliers: ArrayLike | Tensor, outliers: ArrayLike | Tensor) -> float:
    """The chance that an outlier has a higher energy than an inlier, given both sets of energies.

    A tie counts as half. It is the area under the ROC curve: 1 is perfect, and 0.5 is guessing.
    """
    low, high = one_per_row(as_float64(inliers)), one_per_row(as_float64(outliers))
    if any(not len(energies) or energies.isnan().any() for energies in (low, high)):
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


def dequantise(images: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """uint8 images as points of the cube: each pixel uniform in its own 256th of [-1, 1]."""
    return (images + torch.rand(images.shape, generator=generator)) * (2 / LEVELS) - 1


def bits_per_dimension(energies: Tensor, log_partition: float, dimensions: int) -> float:
    """The mean code length, from dequantised images' energies and log ∫ exp(-E) over the cube.

    The uniform density gives 8.
    """
    nats = float(one_per_row(energies).double().mean()) + log_partition
    return nats / (dimensions * math.log(2)) + math.log2(LEVELS / 2)
