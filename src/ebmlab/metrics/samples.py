"""Scores of generated images against real ones."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from ebmlab.atomic import replacing
from ebmlab.data.digest import digest
from ebmlab.data.images import to_pixels
from ebmlab.errors import InputError
from ebmlab.metrics.digit_classifier import DigitClassifier
from ebmlab.metrics.extractors import Extractor
from ebmlab.metrics.frechet import Moments


def cached_features(images: Tensor, extractor: Extractor, cache_dir: Path, device: torch.device) -> Tensor:
    """The features of real images, kept under the digests of the images and the weights."""
    path = cache_dir / f"{extractor.weights_digest[:16]}-{digest(images)}.npy"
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
    return float(softplus(real).mean() + softplus(-generated).mean()) / 2


def relative_variety(generated: Tensor, real: Tensor) -> float:
    """The samples' mean per-pixel standard deviation over the real images'. Identical samples give 0."""
    return float(generated.float().std(0).mean() / real.float().std(0).mean())
