"""Whether generated images are nearer to single training images than unseen real images are."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ebmlab.errors import InputError
from ebmlab.metrics.neighbours import nearest

NEIGHBOURS = 10
HELD_OUT_QUANTILE = 0.01
SURE_COPY = 1 / 3  # whatever the held-out images say, as some may be duplicates of training images
SIGNIFICANCE = 1e-3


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
    distances, rows = nearest(torch.cat([generated, held_out]).float(), train, NEIGHBOURS)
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
