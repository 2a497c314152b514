"""The accuracies of a class-incremental run, and of a pretrained trunk."""

from dataclasses import dataclass
from pathlib import Path

from ebmlab.continual.inputs import AccuracyMatrix
from ebmlab.data.images import LabelledImages
from ebmlab.experiments.continual import Continual, TrunkPretraining
from ebmlab.records import Metric
from ebmlab.scoring import PERCENT, Scores, Scoring


@dataclass(frozen=True)
class ContinualScoring(Scoring[Continual, LabelledImages]):
    def metrics(self, module: Continual, dataset: LabelledImages) -> dict[str, Metric]:
        metrics = {"accuracy": PERCENT, "average_accuracy": PERCENT}
        metrics["forgetting"] = Metric(unit="points", better="lower")
        return (
            metrics if module.closed_form else metrics | {"diversity": Metric(), "gradient_ratio": Metric()}
        )

    def score(self, module: Continual, dataset: LabelledImages, cache_dir: Path) -> Scores:
        """The matrix was filled as the stream went by, since earlier models are not kept."""
        model = module.trained
        matrix = AccuracyMatrix(model["accuracy_matrix"])
        metrics = {
            "accuracy": matrix.final,
            "average_accuracy": matrix.average,
            "forgetting": matrix.forgetting,
        }
        return Scores(
            metrics | model["metrics"],
            notes=model["notes"],
            caveats=["validation images"] if module.split == "validation" else [],
            details={name: model[name] for name in ("class_order", "accuracy_matrix")},
        )


@dataclass(frozen=True)
class PretrainingScoring(Scoring[TrunkPretraining, LabelledImages]):
    def metrics(self, module: TrunkPretraining, dataset: LabelledImages) -> dict[str, Metric]:
        return {"accuracy": PERCENT}

    def score(self, module: TrunkPretraining, dataset: LabelledImages, cache_dir: Path) -> Scores:
        return Scores({"accuracy": module.classifier.accuracy_on(dataset)})
