"""Set pretrained networks in bfloat16 beside the same networks in float32, in time and in their scores."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import cross_val_score
from torch import Tensor

from ebmlab.accel.precision import resolve_precision
from ebmlab.continual import Backbone
from ebmlab.data import Cifar10
from ebmlab.errors import InputError
from ebmlab.metrics import load_extractor
from ebmlab.reports.console import make_console
from ebmlab.runs.config import default_data_dir
from feature_cases import Case

BACKBONES = {"facebook/dinov2-small": 98, "timm/resnet18.a1_in1k": 96}  # with the side of their input
BACKBONE_IMAGES = 400
INCEPTION_IMAGES = 120
DIVISIONS = 20  # The Fréchet distance is measured between the halves of this many random divisions.


def cases() -> Iterator[Case]:
    """Time two backbones and Inception, which are downloaded from the hub unless they are in its cache."""
    say = make_console().print
    if resolve_precision("auto") == "float32":
        say("bfloat16 is left out, because this machine would not choose it.")
        return
    name, images, labels = _images()
    try:
        for source, side in BACKBONES.items():
            ours, exact = (Backbone(source, side, precision) for precision in ("bfloat16", "float32"))
            yield Case(
                f"{source} in bfloat16",
                f"{len(images)} {name} at {side} pixels",
                partial(ours.encode, images),
                "float32",
                partial(exact.encode, images),
                _feature_error if labels is None else partial(_accuracies, labels),
            )
        few = images[:INCEPTION_IMAGES].permute(0, 3, 1, 2)
        yield Case(
            "inception_timm in bfloat16",
            f"{len(few)} {name}",
            partial(load_extractor("inception_timm", precision="bfloat16"), few),
            "float32",
            partial(load_extractor("inception_timm"), few),
            _distances,
        )
    except InputError as error:
        say(f"The remaining networks are left out: {error}")


def _images() -> tuple[str, Tensor, Tensor | None]:
    """Return a name, uint8 images and their labels: CIFAR-10's if it is on disk, and otherwise noise."""
    root = Path(default_data_dir()).expanduser()
    if (root / "cifar10.npz").exists():
        data = Cifar10().load(root)
        return "real CIFAR-10 images", data.x_train[:BACKBONE_IMAGES], data.y_train[:BACKBONE_IMAGES]
    generator = torch.Generator().manual_seed(1)
    noise = torch.randint(256, (BACKBONE_IMAGES, 32, 32, 3), generator=generator, dtype=torch.uint8)
    return "noise images", noise, None


def _feature_error(ours: Tensor, exact: Tensor) -> str:
    return f"features {((ours - exact).norm(dim=1) / exact.norm(dim=1)).mean():.1%} apart"


def _accuracies(labels: Tensor, ours: Tensor, exact: Tensor) -> str:
    """Give the cross-validated accuracy of a linear classifier on each set of features."""
    classifier = LinearDiscriminantAnalysis("lsqr", shrinkage=0.1)
    first, second = (
        100 * cross_val_score(classifier, x.numpy(), labels.numpy()).mean() for x in (ours, exact)
    )
    return f"{_feature_error(ours, exact)}, accuracy {first:.1f} and {second:.1f}"


def _distances(ours: Tensor, exact: Tensor) -> str:
    """Give the mean Fréchet distance between random halves of the images, and its SD over the divisions."""
    generator = torch.Generator().manual_seed(1)
    found = []
    for _ in range(DIVISIONS):
        first, second = torch.randperm(len(ours), generator=generator).chunk(2)
        found.append([_frechet_of_few(x[first].double(), x[second].double()) for x in (ours, exact)])
    means, deviation = np.mean(found, 0), np.std(found, 0, ddof=1)[1]
    return f"{_feature_error(ours, exact)}, FID {means[0]:.1f} and {means[1]:.1f} (SD {deviation:.1f})"


def _frechet_of_few(a: Tensor, b: Tensor) -> float:
    """Compute the Fréchet distance from products of rows, which is quick with far fewer rows than columns."""
    root_a, root_b = ((x - x.mean(0)) / (len(x) - 1) ** 0.5 for x in (a, b))
    traces = root_a.square().sum() + root_b.square().sum()
    cross = torch.linalg.svdvals(root_a @ root_b.T).sum()
    return float((a.mean(0) - b.mean(0)).square().sum() + traces - 2 * cross)
