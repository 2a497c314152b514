"""Scores of generated images against real ones."""

from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from ebmlab.atomic import replacing
from ebmlab.data.digest import digest
from ebmlab.metrics.extractors import Extractor
from ebmlab.metrics.frechet import Moments


def cached_moments(images: Tensor, extractor: Extractor, cache_dir: Path, device: torch.device) -> Moments:
    """The moments of real images' features, kept under the digests of the images and the weights."""
    path = cache_dir / f"{extractor.name}-{extractor.weights_digest[:16]}-{digest(images)}.npz"
    try:
        with path.open("rb") as file, np.load(file) as stored:
            return Moments(stored["mean"], stored["covariance"])
    except (OSError, ValueError, KeyError, EOFError, BadZipFile):
        moments = Moments.of(extractor(images, device))
    with replacing(path) as draft, draft.open("wb") as output:
        np.savez(output, mean=moments.mean, covariance=moments.covariance)
    return moments


def discrimination_log_loss(real: Tensor, generated: Tensor) -> float:
    """The log loss, in nats, of calling an image real with probability sigmoid(-E), given both energies.

    The two classes weigh the same, so equal energies near zero give ln 2. It is no likelihood.
    """
    return float(softplus(real).mean() + softplus(-generated).mean()) / 2


def relative_variety(generated: Tensor, real: Tensor) -> float:
    """The samples' mean per-pixel standard deviation over the real images'. Identical samples give 0."""
    return float(generated.float().std(0).mean() / real.float().std(0).mean())
