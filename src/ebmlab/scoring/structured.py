"""Scoring a structured energy: its labels on test rows, or its actions on held-out and simulated episodes."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from ebmlab.control import MAX_EPISODES
from ebmlab.data.episodes import EpisodeData
from ebmlab.data.multilabel import MultilabelData
from ebmlab.errors import InputError
from ebmlab.experiments.structured import Imitation, Multilabel, Structured
from ebmlab.metrics.multilabel import label_scores, multilabel_scores, row_accuracy
from ebmlab.records import Metric
from ebmlab.scoring import HIGHER, LOWER, PERCENT, Scores, Scoring

PREDICTION_ROWS = 256
SEARCH_METRICS = dict.fromkeys(("learning_rate", "l2", "diversity", "gradient_ratio"), Metric()) | {
    "unconverged_steps": Metric(unit="%")
}


def predict(module: Structured[Any], x: NDArray[np.float32]) -> NDArray[np.float32]:
    batches = torch.from_numpy(x).split(PREDICTION_ROWS)
    return torch.cat([module.energy.predict(batch.to(module.device)).cpu() for batch in batches]).numpy()


def _validation(module: Structured[Any], in_unit: Callable[[float], float]) -> dict[str, float]:
    """The chosen setting's error. A baseline has none, nor has an older run whose grid had one setting."""
    error = float(min(module.trained.get("validation_errors", [math.nan])))
    return {"validation_error": in_unit(error)} if math.isfinite(error) else {}


@dataclass(frozen=True)
class MultilabelScoring(Scoring[Multilabel, MultilabelData]):
    def metrics(self, module: Multilabel, data: MultilabelData) -> dict[str, Metric]:
        names = ("accuracy", "micro_f1", "macro_f1", "subset_accuracy", *["mAP"] * bool(data.y_test.any()))
        scores = dict.fromkeys(names, PERCENT)
        searched = {"validation_error": Metric(unit="%", better="lower")} | SEARCH_METRICS
        return scores if module.is_baseline else scores | searched

    def score(self, module: Multilabel, data: MultilabelData, cache_dir: Path) -> Scores:
        model, data = module.trained, module.examples(data)
        if module.is_baseline:  # a user's own, or an older run, kept only its labels
            labels, ranks = model["test_predictions"].numpy(), "test_probabilities" in model
            p = model["test_probabilities"].numpy() if ranks else labels
        else:
            labels, ranks = (p := predict(module, data.x_test)) > 0.5, True
        scores, each = Scores(multilabel_scores(data.y_test, labels)), label_scores(data.y_test, p)
        if not ranks:
            del each["average_precision"]
        elif data.y_test.any():
            scores.metrics["mAP"] = float(np.nanmean(each["average_precision"]))
        scores.details = {
            name: {key: round(values[i].item(), 2) for key, values in each.items() if not np.isnan(values[i])}
            for i, name in enumerate(data.label_names)
        }
        scores.metrics |= _validation(module, lambda share: 100 * share) | model["metrics"]
        scores.per_example["accuracy"] = row_accuracy(data.y_test, labels)
        scores.caveats += ["validation rows"] * (module.split == "validation")
        if data.dropped_train or data.dropped_test:
            scores.notes.append(
                f"{data.name}: {data.dropped_train} training and {data.dropped_test} test rows with no label "
                f"were dropped, leaving {len(data.y_train)} and {len(data.y_test)}."
            )
        return scores


@dataclass(frozen=True)
class ImitationScoring(Scoring[Imitation, EpisodeData]):
    """configs/module/imitation.yaml explains each setting."""

    rollouts: bool = False
    episodes: int = 100
    rollout_seed: int = 0
    split: Literal["test", "validation"] = "test"

    def __post_init__(self) -> None:
        if not 1 <= self.episodes <= MAX_EPISODES:
            raise InputError(f"episodes must be from 1 to {MAX_EPISODES}, not {self.episodes}")

    def metrics(self, module: Imitation, data: EpisodeData) -> dict[str, Metric]:
        simulated = {"return": HIGHER, "success": PERCENT} if self.rollouts else {}
        return {"action_error": LOWER} | simulated | {"validation_error": LOWER} | SEARCH_METRICS

    def check(self, module: Imitation, data: EpisodeData) -> str:
        if not self.rollouts:
            return ""
        if data.task is None:
            raise InputError("evaluation.rollouts needs an environment: set data.environment")
        with closing(data.task.make()):
            return ""

    def score(self, module: Imitation, data: EpisodeData, cache_dir: Path) -> Scores:
        policy = partial(predict, module)
        data = data.for_validation() if self.split == "validation" else data
        scores = Scores({"action_error": _root_mean_square(policy(data.x_test) - data.y_test)})
        scores.caveats += ["validation episodes"] * (self.split == "validation")
        if self.rollouts:
            ours = data.rollouts(policy, self.episodes, self.rollout_seed)
            random = data.random_rollouts(self.episodes, self.rollout_seed).returns.mean()
            scores.metrics["return"], scores.per_example["return"] = ours.returns.mean(), ours.returns
            if ours.successes is not None:
                scores.metrics["success"] = 100 * ours.successes.mean()
            expert = "" if data.expert_return is None else f", and the demonstrator {data.expert_return:.4g}"
            scores.notes.append(
                f"{data.name}: returns are means of {self.episodes} simulated episodes. "
                f"Random actions get {random:.4g}{expert}."
            )
        else:
            constant = _root_mean_square(data.y_train.mean(0) - data.y_test)
            scores.notes.append(
                f"{data.name}: {data.episodes[0]} training, {data.episodes[1]} validation and "
                f"{data.episodes[2]} test episodes. The mean action has an error of {constant:.4g}."
            )
        scores.metrics |= _validation(module, math.sqrt) | module.trained["metrics"]
        return scores


def _root_mean_square(errors: NDArray[Any]) -> float:
    return float(np.sqrt(np.square(errors, dtype=np.float64).mean()))
