"""Score a class-incremental run by its accuracies."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from ebmlab.continual.inputs import AccuracyMatrix
from ebmlab.data.images import LabelledImages
from ebmlab.errors import InputError
from ebmlab.experiments.continual import Continual
from ebmlab.scoring import PERCENT, PREDICTOR_ARGUMENTS, Examples, Scores, Scoring
from ebmlab.store.records import Metric


@dataclass(frozen=True)
class ContinualScoring(Scoring[Continual, LabelledImages]):
    """Summarises the accuracy matrix that training measured after each task."""

    model_class: ClassVar = "ebmlab.inference.classifiers.ContinualClassifier"
    metric_arguments: ClassVar = PREDICTOR_ARGUMENTS

    def metrics(self, module: Continual, dataset: LabelledImages) -> dict[str, Metric]:
        metrics = {"accuracy": PERCENT, "average_accuracy": PERCENT}
        metrics["forgetting"] = Metric(unit="points", better="lower")
        if not module.closed_form:
            metrics |= {"diversity": Metric(), "gradient_ratio": Metric()}
        if module.chooses_ridge:
            metrics["ridge"] = Metric()
        return metrics

    def examples(self, module: Continual, data: LabelledImages, split: str) -> Examples:
        return Examples(data.x_train, data.x_test, np.array(data.class_names)[data.y_test.numpy()])

    def score(self, module: Continual, dataset: LabelledImages, cache_dir: Path) -> Scores:
        """Read the stored matrix. It cannot be measured again, as the models of earlier tasks are gone."""
        model = module.trained
        if count := model.get("test_images_trained_on"):
            raise InputError(
                f"its accuracies were measured with {count:,} images that init_from was trained on. "
                "Train it again, which leaves those out."
            )
        matrix = AccuracyMatrix(model["accuracy_matrix"])
        metrics = {
            "accuracy": matrix.final,
            "average_accuracy": matrix.average,
            "forgetting": matrix.forgetting,
        }
        scores = Scores(
            metrics | model["metrics"],
            notes=list(model["notes"]),
            caveats=["validation images"] if module.split == "validation" else [],
            details={name: model[name] for name in ("class_order", "accuracy_matrix")},
        )
        if backbone := model.get("backbone"):
            source = backbone["source"]
            name = Path(source).name if Path(source).is_absolute() else source
            precision = backbone.get("precision", "float32")
            scores.notes.append(
                f"{dataset.name}: the frozen, pretrained backbone is {name}, at {backbone['side']} pixels "
                f"and in {precision}."
            )
        if absent := [name for name in model.get("classes", ()) if name not in dataset.class_names]:
            scores.caveats.append(f"{dataset.classes} of its {len(model['classes'])} classes")
            scores.details["classes_not_scored"] = absent
            scores.notes.append(
                f"It chooses among {len(model['classes'])} classes, but {dataset.name} has no images of "
                f"{len(absent)} that it learnt earlier. No score, not even forgetting, covers those."
            )
        return scores
