"""Scoring trained experiments. Training imports nothing from here, so an edit only scores again."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from ebmlab.store.records import Metric

Module = TypeVar("Module")
Dataset = TypeVar("Dataset")
LOWER, HIGHER, PERCENT = Metric(better="lower"), Metric(better="higher"), Metric(unit="%", better="higher")
# The arguments that a user's metric can ask for by name.
DENSITY_ARGUMENTS = ("model", "x", "x_train")
PREDICTOR_ARGUMENTS = (*DENSITY_ARGUMENTS, "y_true", "y_pred")


@dataclass(frozen=True)
class Examples:
    """The examples that a user's metric gets. Inputs are scaled as the network takes them."""

    x_train: Any
    x: Any  # the held-out inputs
    y_true: Any = None  # their targets, in the user's own units


@dataclass(frozen=True)
class Picture:
    pixels: NDArray[Any]  # (height, width, 3) uint8
    columns: list[str] = field(default_factory=list)


@dataclass
class Scores:
    metrics: dict[str, float]
    notes: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    collapsed: str = ""  # how the model is degenerate, if it is
    details: dict[str, Any] = field(default_factory=dict)  # results that are not single numbers
    pictures: dict[str, Picture] = field(default_factory=dict)
    # For a metric that is a mean over test rows: each row's score, so that intervals cover them too.
    per_example: dict[str, NDArray[Any]] = field(default_factory=dict)
    examples_hash: str = ""  # of all the examples that a user's LightningModule was scored on
    first_batch: dict[str, float] = field(default_factory=dict)  # what that module computed on one batch
    # What figures are drawn from: a name for each set of named arrays.
    arrays: dict[str, dict[str, NDArray[Any]]] = field(default_factory=dict)


@dataclass(frozen=True)
class Scoring(Generic[Module, Dataset]):
    """The fields of a subclass are the `evaluation.*` settings."""

    thorough: ClassVar[Mapping[str, object]] = {}  # the settings that `ebmlab evaluate` changes
    # The path of the `ebmlab.inference.Model` that `ebmlab.load` gives. With None, it gives the module.
    # The class is not imported here, so that editing it does not score any run again.
    model_class: ClassVar[str | None] = None
    # The arguments that a function of `evaluation.metrics` can ask for. Some need `examples`.
    metric_arguments: ClassVar[tuple[str, ...]] = ("model", "dataset")

    @property
    def trains_afresh(self) -> bool:
        """Whether it scores new models with the run's settings, as cross-validation does."""
        return False

    def metrics(self, module: Module, dataset: Dataset) -> dict[str, Metric]:
        """Every metric that `score` will give. The first is the experiment's main one."""
        raise NotImplementedError

    def check(self, module: Module, dataset: Dataset) -> str:
        """Raise `InputError` for what would fail later. Return a digest of any weights that scores need."""
        return ""

    def examples(self, module: Module, dataset: Dataset, split: str) -> Examples:
        """Return the training examples and those of `split`, for a user's metrics."""
        raise NotImplementedError

    def score(self, module: Module, dataset: Dataset, cache_dir: Path) -> Scores:
        """Score a module that has loaded its model.pt."""
        raise NotImplementedError


def with_training_facts(scores: Scores, model: Mapping[str, Any]) -> Scores:
    """Add what a density's training measured."""
    scores.metrics["gradient_ratio"] = model["gradient_ratio"]
    if sketches := model.get("sketches"):
        scores.arrays["weights"] = {
            "step": np.array(list(sketches)),
            "sketch": np.stack(list(sketches.values())),
        }
    return scores
