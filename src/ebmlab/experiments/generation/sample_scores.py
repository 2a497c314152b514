"""What fresh samples are like beside real images. Each function adds its findings to `scores`."""

import torch
from torch import Tensor

from ebmlab.experiments.contract import Picture, Scores, Setup
from ebmlab.experiments.generation.tiles import tile
from ebmlab.metrics.distances import Moments, kernel_distance, precision_recall
from ebmlab.metrics.extractors import Extractor
from ebmlab.metrics.images import cached_features, check_copying, digit_histogram, relative_variety
from ebmlab.randomness import stream

MOST_PAIRED = 10_000  # for scores that visit every pair of images
NEIGHBOURS = 3
PRESENT_SHARE = 0.02
COLLAPSED_VARIETY = 0.25
SUSPECTS, SHOWN_NEIGHBOURS = 8, 7


def some(rows: Tensor, count: int) -> Tensor:
    """The same ones in every run, but not the first: MNIST's first test images are its cleanest."""
    return rows[torch.randperm(len(rows), generator=stream(0, "held-out rows"))[:count]]


def add_distances(
    scores: Scores, setup: Setup, extractor: Extractor, fresh: Tensor, buffer: Tensor, held_out: Tensor
) -> None:
    reference, real = (
        cached_features(images, extractor, setup.cache_dir, setup.device)
        for images in (held_out, setup.data.train[: len(fresh)])
    )
    ours, moments = extractor(fresh, setup.device), Moments.of(reference)
    for suffix, features in (("", ours), ("_buffer", extractor(buffer, setup.device)), ("_floor", real)):
        scores.metrics[f"fid_{extractor.name}{suffix}"] = moments.distance(Moments.of(features))

    reference = some(reference, min(len(fresh), MOST_PAIRED))
    scores.metrics |= _paired(extractor.name, ours[: len(reference)], reference)
    scores.details.setdefault("real_images", {}).update(
        _paired(extractor.name, real[: len(reference)], reference)
    )


def _paired(name: str, features: Tensor, reference: Tensor) -> dict[str, float]:
    precision, recall = precision_recall(features, reference, min(NEIGHBOURS, len(features) - 1))
    kid = kernel_distance(features, reference)
    return {f"kid_{name}": kid, f"precision_{name}": precision, f"recall_{name}": recall}


def add_variety(scores: Scores, fresh: Tensor, held_out: Tensor) -> None:
    scores.metrics["sample_variety"] = relative_variety(fresh, held_out)
    if scores.metrics["sample_variety"] < COLLAPSED_VARIETY:
        scores.notes.append("Some runs' samples are nearly all alike: see the metric sample_variety.")


def add_digits(scores: Scores, fresh: Tensor) -> None:
    shares = digit_histogram(fresh)
    scores.metrics["digits_present"] = int((shares >= PRESENT_SHARE).sum())
    scores.metrics["rarest_digit_share"] = float(shares.min())
    scores.details["digit_histogram"] = shares.tolist()


def add_copying(scores: Scores, fresh: Tensor, held_out: Tensor, train: Tensor) -> None:
    found = check_copying(fresh, some(held_out, len(fresh)), train)
    scores.metrics |= {"copied_share": found.share, "nearest_distance_ratio": found.distance_ratio}
    scores.details.setdefault("real_images", {})["copied_share"] = found.held_out_share
    if found.flagged:
        scores.notes.append("Some runs' samples copy training images: see copied_share and nearest.png.")
        scores.caveats.append("samples that copy training images")
    suspects = found.closeness.argsort(stable=True)[:SUSPECTS]
    rows = torch.cat([fresh[suspects, None], train[found.neighbours[suspects, :SHOWN_NEIGHBOURS]]], 1)
    columns = ["sample", *map(str, range(1, rows.shape[1]))]
    scores.pictures["nearest"] = Picture(tile(rows.flatten(0, 1), len(columns)), columns)
