"""These metrics judge an image energy by the samples that it generates, and by its values on real images."""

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
from ebmlab.metrics.distances import Moments, as_float64, nearest_neighbours
from ebmlab.metrics.extractors import SMALL_NETWORK_BATCH, DigitClassifier, Extractor

PIXEL_LEVELS = 256

COPY_NEIGHBOURS = 10
# An image counts as a copy if its closeness is below this quantile of the held-out images' closeness.
HELD_OUT_QUANTILE = 0.01
# The threshold never falls below this, because some held-out images may duplicate training images.
MIN_COPY_THRESHOLD = 1 / 3
COPYING_SIGNIFICANCE = 1e-3


def cached_features(images: Tensor, extractor: Extractor, cache_dir: Path, device: torch.device) -> Tensor:
    """Return the `(N, D)` features of real images, from a file in `cache_dir` if they were computed before.

    The file is named by hashes of the images and of the extractor's weights. A damaged file is replaced.
    """
    # The name is needed too, because two extractors may read different layers of the same network.
    name = re.sub(r"\W+", "_", extractor.name)[-40:]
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
    """Return the mean and covariance of `cached_features`."""
    return Moments.of(cached_features(images, extractor, cache_dir, device))


def digit_histogram(images: Tensor) -> Tensor:
    """Classify images with ebmlab's MNIST classifier, and return how often each digit occurs.

    A digit with a share near zero suggests that the model has dropped a mode. The classifier assigns a
    digit to every image, even to noise, so the histogram says nothing about the quality of the images.

    Args:
        images: A uint8 tensor of shape `(N, 1, 28, 28)`.

    Returns:
        The shares of the digits 0 to 9, as a float64 tensor of shape `(10,)` that sums to 1.

    Example:
        >>> shares = digit_histogram(torch.zeros(4, 1, 28, 28, dtype=torch.uint8))
        >>> shares.shape, float(shares.max())  # Identical images all get the same digit.
        (torch.Size([10]), 1.0)
    """
    return read_digits(images).bincount(minlength=10).double() / len(images)


@torch.no_grad()
def read_digits(images: Tensor) -> Tensor:
    """Return the digit that ebmlab's MNIST classifier sees in each of the uint8 `(N, 1, 28, 28)` images."""
    if images.dtype != torch.uint8 or images.shape[1:] != (1, 28, 28) or len(images) == 0:
        raise InputError(
            "images must be a uint8 tensor of shape (n, 1, 28, 28) with n >= 1, "
            f"not {images.dtype} of shape {tuple(images.shape)}"
        )
    classifier = DigitClassifier.trained()
    batches = images.split(SMALL_NETWORK_BATCH)
    return torch.cat([classifier(to_pixels(batch.cpu())).argmax(1) for batch in batches])


def discrimination_log_loss(real: Tensor, generated: Tensor) -> float:
    """Compute the log loss, in nats, of a classifier that calls an image real with probability sigmoid(-E).

    The arguments are the energies of real and of generated images. The two classes are weighted equally,
    so energies that are all zero give ln 2. This is not a likelihood of the images.
    """
    total = softplus(one_per_row(real)).mean() + softplus(-one_per_row(generated)).mean()
    return total.item() / 2


def relative_variety(generated: Tensor, real: Tensor) -> float:
    """Divide the samples' mean per-pixel standard deviation by that of the real images.

    Identical samples give 0, and samples that vary as much as real images give 1.
    """
    return float(generated.float().std(0).mean() / real.float().std(0).mean())


@dataclass(frozen=True)
class Copying:
    """Holds the result of `check_copying` for N generated images.

    Attributes:
        share: The share of generated images that count as copies.
        held_out_share: The share of held-out images that count as copies. It is normally about 0.01.
        distance_ratio: The generated images' mean distance to their nearest training image, divided by
            that of the held-out images.
        flagged: Whether `share` is significantly greater than `held_out_share`.
        closeness: Each generated image's distance to its nearest training image, divided by the distance
            to its tenth nearest. The shape is `(N,)`, and a copy has a value near 0.
        neighbours: The indices of those training images, of shape `(N, 10)`, nearest first.
    """

    share: float
    held_out_share: float
    distance_ratio: float
    flagged: bool
    closeness: Tensor
    neighbours: Tensor


def check_copying(generated: Tensor, held_out: Tensor, train: Tensor) -> Copying:
    """Test whether generated images copy the training set.

    A blurred or nearly empty image is near to many training images, but a copy is near to only one. An
    image's closeness is therefore its Euclidean distance to the nearest training image, divided by its
    distance to the tenth nearest. It counts as a copy if its closeness is below 1/3, or below that of 99%
    of the held-out images. Shifted and flipped copies are not detected.

    Args:
        generated: The model's samples, of shape `(N, ...)`.
        held_out: Real images that the model was not trained on, of shape `(M, ...)`.
        train: The training images, of shape `(T, ...)`. All three sets need at least two images, of the
            same shape and pixel range. They can be uint8 or floating point.

    Returns:
        A `Copying`. Its `share` is the share of generated images that count as copies. Its `flagged` is
        true if that exceeds the held-out images' share by Fisher's one-sided exact test, at p < 0.001.

    Example:
        >>> images = torch.rand(150, 1, 8, 8, generator=torch.Generator().manual_seed(0))
        >>> train, held_out = images[:100], images[100:]
        >>> result = check_copying(train[:20], held_out, train)
        >>> result.flagged, result.share
        (True, 1.0)
    """
    from scipy.stats import fisher_exact  # It is slow to import.

    shapes = [tuple(images.shape) for images in (generated, held_out, train)]
    image_shapes = {shape[1:] for shape in shapes}
    if len(image_shapes) > 1 or any(len(shape) < 2 or shape[0] < 2 for shape in shapes):
        raise InputError(
            "generated, held_out and train must each hold two or more images, all of one shape, "
            f"but their shapes are {shapes}"
        )

    queries = torch.cat([generated, held_out])
    if train.dtype == torch.uint8:
        queries = queries.float()
    else:
        # The search uses dot products, in which a common offset would swamp the differences.
        origin = train[0]
        queries = queries.double() - origin
        train = train.double() - origin
    distances, neighbours = nearest_neighbours(queries, train, COPY_NEIGHBOURS)

    sizes = [len(generated), len(held_out)]
    tiny = torch.finfo().tiny
    closeness = distances[:, 0] / distances[:, -1].clamp(min=tiny)
    generated_closeness, held_out_closeness = closeness.split(sizes)
    generated_distances, held_out_distances = distances[:, 0].split(sizes)

    quantile = held_out_closeness.quantile(HELD_OUT_QUANTILE, interpolation="lower")
    threshold = quantile.clamp(min=MIN_COPY_THRESHOLD)
    generated_copies = int((generated_closeness < threshold).sum())
    held_out_copies = int((held_out_closeness < threshold).sum())
    contingency_table = [
        [generated_copies, len(generated) - generated_copies],
        [held_out_copies, len(held_out) - held_out_copies],
    ]
    p_value = fisher_exact(contingency_table, alternative="greater").pvalue
    return Copying(
        share=generated_copies / len(generated),
        held_out_share=held_out_copies / len(held_out),
        distance_ratio=float(generated_distances.mean()) / max(float(held_out_distances.mean()), tiny),
        flagged=bool(p_value < COPYING_SIGNIFICANCE),
        closeness=generated_closeness,
        neighbours=neighbours[: len(generated)],
    )


def auroc(inliers: ArrayLike | Tensor, outliers: ArrayLike | Tensor) -> float:
    """Compute the area under the ROC curve for detecting outliers by their high energy.

    It equals P(E_out > E_in) + P(E_out = E_in) / 2, for a random outlier and a random inlier.

    Args:
        inliers: The energies of in-distribution examples, of shape `(N,)` or `(N, 1)`.
        outliers: The energies of outliers, of shape `(M,)` or `(M, 1)`.

    Returns:
        The area, from 0 to 1. Perfect detection gives 1, and guessing gives 0.5.

    Example:
        >>> auroc(inliers=[0.0, 2.0], outliers=[1.0, 3.0])
        0.75
    """
    inlier_energies = one_per_row(as_float64(inliers))
    outlier_energies = one_per_row(as_float64(outliers)).contiguous()
    for energies in (inlier_energies, outlier_energies):
        if len(energies) == 0 or energies.isnan().any():
            raise InputError("inliers and outliers must each hold at least one energy, and no NaN")
    sorted_inliers = inlier_energies.sort().values
    # These count the pairs in which the inlier has the lower energy, first without ties and then with them.
    lower = int(torch.searchsorted(sorted_inliers, outlier_energies, side="left").sum())
    lower_or_tied = int(torch.searchsorted(sorted_inliers, outlier_energies, side="right").sum())
    return (lower + lower_or_tied) / (2 * len(inlier_energies) * len(outlier_energies))


def _uniform_noise(images: Tensor, generator: Generator) -> Tensor:
    return torch.randint(PIXEL_LEVELS, images.shape, generator=generator, dtype=torch.uint8)


def _scramble_pixels(images: Tensor, generator: Generator) -> Tensor:
    """Shuffle the pixels, with one permutation for all images and channels."""
    pixels = images.flatten(2)
    return pixels[..., torch.randperm(pixels.shape[2], generator=generator)].reshape(images.shape)


# Each function turns uint8 `(N, C, H, W)` images into outliers of the same shape and type.
OUTLIERS: dict[str, Callable[[Tensor, Generator], Tensor]] = {
    "noise": _uniform_noise,
    "scrambled": _scramble_pixels,
    "inverted": lambda images, _: 255 - images,
    "upside_down": lambda images, _: images.flip(2),
    "mirrored": lambda images, _: images.flip(3),
}


def dequantise(images: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Map uint8 images to [-1, 1], drawing each pixel uniformly from its own one of 256 equal bins."""
    return (images + torch.rand(images.shape, generator=generator)) * (2 / PIXEL_LEVELS) - 1


def bits_per_dimension(energies: Tensor, log_partition: float, dimensions: int) -> float:
    """Compute the mean negative log-likelihood of 8-bit images, in bits per dimension.

    Args:
        energies: The energies of dequantised images, of shape `(N,)` or `(N, 1)`.
        log_partition: The log of the integral of exp(-E) over the cube [-1, 1]^dimensions.
        dimensions: The number of values in one image.

    Returns:
        The bits per dimension. The uniform density gives 8.
    """
    nats = float(one_per_row(energies).double().mean()) + log_partition
    # The second term converts a density on [-1, 1] to the probability of a bin of width 2 / 256.
    return nats / (dimensions * math.log(2)) + math.log2(PIXEL_LEVELS / 2)
