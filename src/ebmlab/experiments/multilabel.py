"""Train a structured energy for multilabel classification, as Blondel et al. do."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor

from ebmlab.data.multilabel import MultilabelData
from ebmlab.errors import InputError
from ebmlab.experiments.structured import SEARCH_KINDS, Structured
from ebmlab.experiments.trained_rows import hashes_of
from ebmlab.fenchel_young import FenchelYoungLoss
from ebmlab.learners.holdout import holdout
from ebmlab.learners.multilabel_baselines import Predictor
from ebmlab.store.records import CurveRow
from ebmlab.training.checkpoints import State
from ebmlab.training.steps import Data

MIN_SELECTION_ROWS = 10


@dataclass(eq=False, repr=False, kw_only=True)
class Multilabel(Structured[MultilabelData]):
    """Trains a multilabel classifier. A scikit-learn baseline has no steps, and so needs no Trainer."""

    kinds: ClassVar = {
        "data": ("multilabel data",),
        "energy": ("structured energy", "multilabel baseline"),
        **SEARCH_KINDS,
    }
    scoring: ClassVar = "ebmlab.scoring.multilabel.MultilabelScoring"

    validation_fraction: float = 0.25
    split: Literal["test", "validation"] = "test"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._earlier_choice: dict[str, float] = {}  # the learning rate and the penalty of `init_from`
        self._has_seen_validation_rows = False
        self._notes: list[str] = []

    def splits(self, dataset: MultilabelData) -> MultilabelData:
        return dataset.for_validation() if self.split == "validation" else dataset

    @property
    def is_baseline(self) -> bool:
        return getattr(self.energy, "kind", None) == "multilabel baseline"

    def datamodule(self, dataset: MultilabelData, needed: Mapping[str, State]) -> Data:
        if not self.is_baseline:
            return self._search_on_unseen_rows(dataset)
        if self.beta or self.build("loss") != FenchelYoungLoss():
            raise InputError(
                f"{type(self.energy).__name__} has no loss and no beta, so yours would be ignored"
            )
        self.dataset = dataset
        return Data(0, lambda step: step)

    def _search_on_unseen_rows(self, dataset: MultilabelData) -> Data:
        """Set up a search that compares its settings only on rows that `init_from` was not trained on."""
        grid = replace(self.grid(), validation_fraction=self.validation_fraction)
        hashes = hashes_of(dataset, "train") if len(self.inherited_rows) else None
        if hashes is None:
            return self.search_on(dataset, grid)
        fit_rows, held_rows = holdout(len(hashes), self.validation_fraction, self.seed)
        seen = torch.from_numpy(np.isin(hashes[held_rows.numpy()], self.inherited_rows))
        self._has_seen_validation_rows = bool(seen.any())
        if not seen.any() or len(grid.settings) == 1:
            return self.search_on(dataset, grid)

        counts = f"{int(seen.sum()):,} of the {len(seen):,} rows on which the grid's settings are compared"
        if (~seen).sum() < MIN_SELECTION_ROWS:
            rate = _nearest(grid.learning_rates, self._earlier_choice["learning_rate"])
            l2 = _nearest(grid.l2_penalties, self._earlier_choice["l2"])
            self._notes = [
                f"init_from was trained on {counts}, which leaves too few for a search. The run took the "
                "setting that is nearest to the choice of init_from."
            ]
            return self.search_on(dataset, replace(grid, learning_rates=[rate], l2_penalties=[l2]))
        data = self.search_on(dataset, grid)
        self.search.fit_rows = torch.cat([fit_rows, held_rows[seen]])
        self.search.validation_rows = held_rows[~seen]
        self._notes = [f"{counts} were left out, because init_from was trained on them."]
        return data

    def validation_errors(self) -> Tensor:
        if self._has_seen_validation_rows and not self.search.search_steps:
            return torch.tensor([math.nan])  # It would be measured on rows that the weights have seen.
        return super().validation_errors()

    def check(self, data: Data) -> str:
        return "scikit-learn" if self.is_baseline else "torch"

    def model(self, curves: Sequence[CurveRow]) -> State:
        if not self.is_baseline:
            model = super().model(curves)
            return model | {"notes": self._notes} if self._notes else model
        predictor = self.energy.fit(self.dataset.x_train, self.dataset.y_train, self.seed)  # type: ignore[operator]
        if not isinstance(predictor, Predictor):  # A user's baseline may return any function.
            return {"test_predictions": torch.as_tensor(predictor(self.dataset.x_test)).bool(), "metrics": {}}
        probabilities = torch.tensor(predictor.probabilities(self.dataset.x_test))
        return {
            "test_predictions": probabilities > 0.5,
            "metrics": {},
            "test_probabilities": probabilities,
            "predictor": {name: torch.tensor(array) for name, array in vars(predictor).items()},
        }

    def fitted_afresh(self, dataset: MultilabelData, seed: int) -> "Multilabel":
        """Train a new module with these settings on other rows. This needs no Trainer."""
        module = replace(self, seed=seed, split="test").to(self.device)
        module.datamodule(dataset, {})
        if module.is_baseline:
            return module.load_model(module.model([]))
        module.search.fit()
        return module.eval()

    def start_from(self, model: State) -> None:
        if self.is_baseline:
            raise InputError(f"{type(self.energy).__name__} has no weights to start from")
        super().start_from(model)
        self._earlier_choice = model["metrics"]

    def load_model(self, model: State) -> Self:
        self.trained = model
        return self if self.is_baseline else super().load_model(model)


def _nearest(values: Sequence[float], wanted: float) -> float:
    """Return the value that is nearest to `wanted` on a logarithmic scale."""
    tiny = sys.float_info.min  # A penalty may be zero.
    return min(values, key=lambda value: abs(math.log(value + tiny) - math.log(wanted + tiny)))
