"""This module scores a class-conditional energy, as an image energy and as a classifier."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor

from ebmlab.data.images import ImageSet, to_pixels
from ebmlab.errors import require_non_negative
from ebmlab.experiments.classes import with_labels
from ebmlab.experiments.images import Generation, tile
from ebmlab.metrics.images import read_digits
from ebmlab.randomness import stream
from ebmlab.scoring import LOWER, PERCENT, PREDICTOR_ARGUMENTS, Examples, Picture, Scores
from ebmlab.scoring.chains import BATCH_SIZE, Chains
from ebmlab.scoring.images import MAX_SAMPLES, MAX_SHOWN, ImageScoring, grid_and_array
from ebmlab.store.records import Metric

SHOWN_PER_CLASS = 10
SHOWN_CLASSES = 20  # in the picture that a run's evaluation keeps


@dataclass(frozen=True)
class ClassScoring(ImageScoring):
    """Adds the classifier's accuracy, and how often a sample shows the class that was asked for.

    Each sample's class is drawn at random, with the frequencies of the training images. The distances
    therefore compare with those of an unconditional model.
    """

    model_class: ClassVar = "ebmlab.inference.classes.ClassModel"
    metric_arguments: ClassVar = (*PREDICTOR_ARGUMENTS, "y_score")
    sample_settings: ClassVar = (*ImageScoring.sample_settings, "guidance")

    guidance: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_non_negative(guidance=self.guidance)

    def metrics(self, module: Generation, data: ImageSet) -> dict[str, Metric]:
        metrics = {f"fid_{self.extractor}": LOWER, "accuracy": PERCENT}
        if _labels_are_digits(module) and self._reads_digits(data):
            metrics["digit_agreement"] = PERCENT
        return metrics | {"own_agreement": PERCENT} | super().metrics(module, data)

    def examples(self, module: Generation, data: ImageSet, split: str) -> Examples:
        labels = getattr(with_labels(data), f"y_{split}").numpy()
        names = np.array(module.sizes["class_names"])
        return replace(super().examples(module, data, split), y_true=names[labels])

    def score(self, module: Generation, data: ImageSet, cache_dir: Path) -> Scores:
        scores = super().score(module, data, cache_dir)
        correct = _classify(module, getattr(data, self.split)) == getattr(data, f"y_{self.split}")
        scores.metrics["accuracy"] = _percentage(correct)
        # A run's summary shows the first few metrics, so they are put in their declared order.
        scores.metrics = {name: scores.metrics[name] for name in self.metrics(module, data)}
        scores.per_example["accuracy"] = 100 * correct.double().numpy()
        scores.notes.append(
            "With classes, each chain's class is drawn with the training images' frequencies, and a real "
            f"image's energy is that under its predicted class. Accuracy is on {len(correct):,} {self.split} "
            "images."
        )
        return scores

    def chains(self, module: Generation, steps: int | None = None) -> Chains:
        chains = super().chains(module, steps)
        counts = torch.tensor(module.sizes["class_counts"], dtype=torch.double)
        labels = counts.multinomial(MAX_SAMPLES, replacement=True, generator=stream(chains.seed, "classes"))
        return replace(chains, labels=labels, guidance=self.guidance)

    def sample(self, module: Generation, label: int | None = None) -> Scores:
        """Draw what `ebmlab sample` writes: the class number `label`, or else a row for each class."""
        names = module.sizes["class_names"]
        shown = torch.arange(min(len(names), self.samples)) if label is None else torch.tensor([label])
        chains = replace(self.chains(module), labels=shown)
        images = chains.draw(module.energy, self.samples)
        scores = grid_and_array("samples", images.permute(0, 2, 3, 1).numpy())
        scores.arrays["samples"]["labels"] = np.array(names)[chains.labels_of(range(self.samples)).numpy()]
        scores.notes.append(f"{chains.describe(self.samples)}. The strips' columns are Langevin steps.")
        if label is None:
            scores.pictures["samples"] = _row_for_each_class(images, len(shown))
            scores.notes.append(f"The rows show these classes: {', '.join(names[: len(shown)])}.")
        scores.pictures["chains"] = chains.strips(module.energy)
        return scores

    def _add_samples(
        self, scores: Scores, module: Generation, data: ImageSet, chains: Chains, fresh: Tensor
    ) -> None:
        """Picture a row for each class, and add how often the samples show their class."""
        asked = chains.labels_of(range(len(fresh)))
        scores.metrics["own_agreement"] = _percentage(_classify(module, fresh) == asked)
        if "digit_agreement" in self.metrics(module, data):
            digits = torch.tensor([int(name) for name in module.sizes["class_names"]])
            scores.metrics["digit_agreement"] = _percentage(read_digits(fresh) == digits[asked])
        rows = min(module.sizes["classes"], SHOWN_CLASSES)
        shown = replace(chains, labels=torch.arange(rows)).draw(module.energy, rows * SHOWN_PER_CLASS)
        scores.pictures["samples"] = _row_for_each_class(shown, rows)


def shown_samples(classes: int) -> int:
    """Return how many samples fill a picture with a row for each class."""
    return classes * min(SHOWN_PER_CLASS, MAX_SHOWN // classes)


def _row_for_each_class(images: Tensor, classes: int) -> Picture:
    """Picture images whose classes come in turn. A row that has too few is filled with white."""
    blanks = images.new_full((-len(images) % classes, *images.shape[1:]), 255)
    by_class = torch.cat([images, blanks]).unflatten(0, (-1, classes)).transpose(0, 1)
    return Picture(tile(by_class.flatten(0, 1), by_class.shape[1]))


def _labels_are_digits(module: Generation) -> bool:
    return set(module.sizes["class_names"]) <= set("0123456789")


@torch.no_grad()
def _classify(module: Generation, images: Tensor) -> Tensor:
    """Return the class number that the model predicts for each uint8 image."""
    logits = cast(Any, module.energy).logits
    return torch.cat(
        [logits(to_pixels(x).to(module.device)).argmax(1).cpu() for x in images.split(BATCH_SIZE)]
    )


def _percentage(hits: Tensor) -> float:
    return 100 * float(hits.double().mean())
