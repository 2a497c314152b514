"""This package scores trained experiments. Training imports none of it, so an edit never retrains a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from ebmlab.store.records import Metric

Module = TypeVar("Module")
Dataset = TypeVar("Dataset")
LOWER = Metric(better="lower")
HIGHER = Metric(better="higher")
PERCENT = Metric(unit="%", better="higher")
# The arguments that a user's metric can ask for by name.
DENSITY_ARGUMENTS = ("model", "x", "x_train")
PREDICTOR_ARGUMENTS = (*DENSITY_ARGUMENTS, "y_true", "y_pred")


@dataclass(frozen=True)
class Examples:
    """Hold the examples that a user's metric gets. Inputs are scaled as the network takes them."""

    x_train: Any
    x: Any  # the held-out inputs
    y_true: Any = None  # their targets, in the user's own units


@dataclass(frozen=True)
class Picture:
    """Hold uint8 pixels shaped `(height, width, 3)`, and a heading for each column if it is a grid."""

    pixels: NDArray[Any]
    columns: list[str] = field(default_factory=list)


@dataclass
class Scores:
    """Hold everything that one evaluation found. Only `metrics` is required.

    Attributes:
        metrics: The value of each metric.
        notes: Sentences that reports show below the table.
        caveats: What the scores were measured on, if that limits them, such as "validation rows".
        collapsed: How the model is degenerate, if it is.
        details: Results that are not single numbers, as plain values.
        pictures: Pictures to save beside the record, by name.
        per_example: For a metric that is a mean over test rows, each row's score. Intervals then cover the
            sampling of those rows too.
        examples_hash: A hash of all the examples that a user's LightningModule was scored on.
        first_batch: What that module computed on its first test batch.
        arrays: The named sets of arrays that figures are drawn from.
    """

    metrics: dict[str, float]
    notes: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    collapsed: str = ""
    details: dict[str, Any] = field(default_factory=dict)
    pictures: dict[str, Picture] = field(default_factory=dict)
    per_example: dict[str, NDArray[Any]] = field(default_factory=dict)
    examples_hash: str = ""
    first_batch: dict[str, float] = field(default_factory=dict)
    arrays: dict[str, dict[str, NDArray[Any]]] = field(default_factory=dict)


@dataclass(frozen=True)
class Scoring(Generic[Module, Dataset]):
    """Score the model of an `Experiment`.

    A subclass is a frozen dataclass whose fields are the `evaluation.*` settings. It needs `metrics` and
    `score`. Give it a field `split`, which is "test" or "validation", so that the experiment can be tuned.
    Each method's `dataset` is what the experiment's `splits` returned, without any held-out rows that
    `init_from` was trained on.

    Attributes:
        thorough: The settings that `ebmlab evaluate` changes by default.
        model_class: The import path of the `ebmlab.inference.Model` that `ebmlab.load` returns and
            `ebmlab predict` uses. With None, `ebmlab.load` returns the module. The class is not imported
            here, so that editing it does not score any run again.
        metric_arguments: The arguments that a function of `evaluation.metrics` can ask for. All but
            `model` and `dataset` need `examples`.
    """

    thorough: ClassVar[Mapping[str, object]] = {}
    model_class: ClassVar[str | None] = None
    metric_arguments: ClassVar[tuple[str, ...]] = ("model", "dataset")

    @property
    def trains_afresh(self) -> bool:
        """Return whether it scores new models with the run's settings, as cross-validation does."""
        return False

    def metrics(self, module: Module, dataset: Dataset) -> dict[str, Metric]:
        """Declare every metric that `score` will give. The first is the experiment's main one."""
        raise NotImplementedError

    def check(self, module: Module, dataset: Dataset) -> str:
        """Raise `InputError` for what would fail later. Return a hash of any weights that scoring uses."""
        return ""

    def examples(self, module: Module, dataset: Dataset, split: str) -> Examples:
        """Return the training examples and those of `split`, for a user's metrics."""
        raise NotImplementedError

    def score(self, module: Module, dataset: Dataset, cache_dir: Path) -> Scores:
        """Score a module that has loaded its model.pt."""
        raise NotImplementedError


def with_training_facts(scores: Scores, model: Mapping[str, Any]) -> Scores:
    """Add the gradient ratio and the weights' sketches, which a density measures while it trains."""
    scores.metrics["gradient_ratio"] = model["gradient_ratio"]
    if sketches := model.get("sketches"):
        scores.arrays["weights"] = {
            "step": np.array(list(sketches)),
            "sketch": np.stack(list(sketches.values())),
        }
    return scores
