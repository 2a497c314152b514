"""Multilabel classification with a structured energy, from Blondel et al."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import torch

from ebmlab.data.multilabel import MultilabelData
from ebmlab.errors import InputError
from ebmlab.experiments.structured import SEARCH_KINDS, Structured
from ebmlab.fenchel_young import FenchelYoungLoss
from ebmlab.learners.multilabel_baselines import Predictor
from ebmlab.store.records import CurveRow
from ebmlab.training.checkpoints import State
from ebmlab.training.steps import Data


@dataclass(eq=False, repr=False, kw_only=True)
class Multilabel(Structured[MultilabelData]):
    """Multilabel classification. A scikit-learn baseline has no steps, and so needs no Trainer."""

    kinds: ClassVar = {
        "data": ("multilabel data",),
        "energy": ("structured energy", "multilabel baseline"),
        **SEARCH_KINDS,
    }
    scoring: ClassVar = "ebmlab.scoring.multilabel.MultilabelScoring"

    validation_fraction: float = 0.25
    split: Literal["test", "validation"] = "test"

    def examples(self, dataset: MultilabelData) -> MultilabelData:
        """The rows that it trains and is scored on."""
        return dataset.for_validation() if self.split == "validation" else dataset

    @property
    def is_baseline(self) -> bool:
        return getattr(self.energy, "kind", None) == "multilabel baseline"

    def datamodule(self, dataset: MultilabelData, needed: Mapping[str, State]) -> Data:
        dataset = self.examples(dataset)
        if not self.is_baseline:
            return self.search_on(dataset, None, validation_fraction=self.validation_fraction)
        if self.beta or self.build("loss") != FenchelYoungLoss():
            raise InputError(
                f"{type(self.energy).__name__} has no loss and no beta, so yours would be ignored"
            )
        self.dataset = dataset
        return Data(0, lambda step: step)

    def check(self, data: Data) -> str:
        return "scikit-learn" if self.is_baseline else "torch"

    def model(self, curves: Sequence[CurveRow]) -> State:
        if not self.is_baseline:
            return super().model(curves)
        predictor = self.energy.fit(self.dataset.x_train, self.dataset.y_train, self.seed)  # type: ignore[operator]
        if not isinstance(predictor, Predictor):  # a user's own may be any function
            return {"test_predictions": torch.as_tensor(predictor(self.dataset.x_test)).bool(), "metrics": {}}
        probabilities = torch.tensor(predictor.probabilities(self.dataset.x_test))
        return {
            "test_predictions": probabilities > 0.5,
            "metrics": {},
            "test_probabilities": probabilities,
            "predictor": {name: torch.tensor(array) for name, array in vars(predictor).items()},
        }

    def fitted_afresh(self, dataset: MultilabelData, seed: int) -> "Multilabel":
        """A new module with these settings, trained on other rows by the library's loop, with no Trainer."""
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

    def load_model(self, model: State) -> Self:
        self.trained = model
        return self if self.is_baseline else super().load_model(model)
