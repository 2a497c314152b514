"""Score the classifier whose trunk a continual run freezes."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from ebmlab.data.images import LabelledImages
from ebmlab.experiments.pretraining import TrunkPretraining
from ebmlab.scoring import PERCENT, PREDICTOR_ARGUMENTS, Examples, Scores, Scoring
from ebmlab.store.records import Metric


@dataclass(frozen=True)
class PretrainingScoring(Scoring[TrunkPretraining, LabelledImages]):
    """Measures the classifier's accuracy on held-out images."""

    model_class: ClassVar = "ebmlab.inference.classifiers.PretrainedClassifier"
    metric_arguments: ClassVar = PREDICTOR_ARGUMENTS

    def metrics(self, module: TrunkPretraining, dataset: LabelledImages) -> dict[str, Metric]:
        return {"accuracy": PERCENT}

    def examples(self, module: TrunkPretraining, data: LabelledImages, split: str) -> Examples:
        return Examples(data.x_train, data.x_test, np.array(data.class_names)[data.y_test.numpy()])

    def score(self, module: TrunkPretraining, dataset: LabelledImages, cache_dir: Path) -> Scores:
        caveats = ["validation images"] if module.split == "validation" else []
        return Scores({"accuracy": module.classifier.accuracy_on(dataset)}, caveats=caveats)
