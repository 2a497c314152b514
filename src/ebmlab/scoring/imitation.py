"""Score a policy's actions on held-out and simulated episodes."""

import math
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from ebmlab.control import MAX_EPISODES
from ebmlab.data.episodes import EpisodeData
from ebmlab.errors import InputError
from ebmlab.experiments.imitation import Imitation
from ebmlab.scoring import HIGHER, LOWER, PERCENT, PREDICTOR_ARGUMENTS, Examples, Scores, Scoring
from ebmlab.scoring.structured import SEARCH_METRICS, predict, validation_error
from ebmlab.store.records import Metric


@dataclass(frozen=True)
class ImitationScoring(Scoring[Imitation, EpisodeData]):
    """Measure a policy's error and its returns. configs/module/imitation.yaml explains each setting."""

    model_class: ClassVar = "ebmlab.inference.policies.PolicyModel"
    metric_arguments: ClassVar = PREDICTOR_ARGUMENTS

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

    def examples(self, module: Imitation, data: EpisodeData, split: str) -> Examples:
        data = data.for_validation() if split == "validation" else data
        return Examples(data.x_train, data.x_test, data.action_range.from_unit(data.y_test))

    def score(self, module: Imitation, data: EpisodeData, cache_dir: Path) -> Scores:
        policy = partial(predict, module)
        data = data.for_validation() if self.split == "validation" else data
        scores = Scores({"action_error": _root_mean_square(policy(data.x_test) - data.y_test)})
        if self.split == "validation":
            scores.caveats.append("validation episodes")
        if self.rollouts:
            ours = data.rollouts(policy, self.episodes, self.rollout_seed)
            random_return = data.random_rollouts(self.episodes, self.rollout_seed).returns.mean()
            scores.metrics["return"] = ours.returns.mean()
            scores.per_example["return"] = ours.returns
            if ours.successes is not None:
                scores.metrics["success"] = 100 * ours.successes.mean()
            expert = "" if data.expert_return is None else f", and the demonstrator {data.expert_return:.4g}"
            scores.notes.append(
                f"{data.name}: returns are means of {self.episodes} simulated episodes. "
                f"Random actions get {random_return:.4g}{expert}."
            )
        else:
            constant_error = _root_mean_square(data.y_train.mean(0) - data.y_test)
            scores.notes.append(
                f"{data.name}: {data.episodes[0]} training, {data.episodes[1]} validation and "
                f"{data.episodes[2]} test episodes. The mean action has an error of {constant_error:.4g}."
            )
        scores.metrics |= validation_error(module, math.sqrt) | module.trained["metrics"]
        return scores


def _root_mean_square(errors: NDArray[Any]) -> float:
    return float(np.sqrt(np.square(errors, dtype=np.float64).mean()))
