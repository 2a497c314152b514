"""Behaviour cloning with actions in [0, 1]^k."""

from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from ebmlab.control import MAX_EPISODES
from ebmlab.errors import InputError
from ebmlab.experiments.contract import Checked, Scores, Setup, State
from ebmlab.experiments.structured.search import SEARCH_METRICS, GridExperiment, predict
from ebmlab.records import Metric


@dataclass(frozen=True)
class RolloutSettings:
    """configs/experiment/imitation.yaml explains each setting."""

    rollouts: bool = False
    episodes: int = 100
    rollout_seed: int = 0

    def __post_init__(self) -> None:
        if not 1 <= self.episodes <= MAX_EPISODES:
            raise InputError(f"episodes must be from 1 to {MAX_EPISODES}, not {self.episodes}")


@dataclass(frozen=True, kw_only=True)
class Imitation(GridExperiment):
    revision: ClassVar = 1
    parts: ClassVar = {
        "data": ("episode data",),
        "energy": ("structured energy",),
        "loss": ("structured loss",),
        "regulariser": ("regulariser",),
    }
    evaluation_settings: ClassVar = RolloutSettings
    select_by: ClassVar[Literal["squared_error"]] = "squared_error"

    hidden: int | None = None  # read by the YAML of the energies that have such a width

    def validation(self, setup: Setup) -> tuple[Tensor, Tensor]:
        return torch.from_numpy(setup.data.x_validation), torch.from_numpy(setup.data.y_validation)

    def metrics(self, setup: Setup) -> dict[str, Metric]:
        metrics = {"action_error": Metric(better="lower")}
        if setup.evaluation.rollouts:
            metrics |= {"return": Metric(better="higher"), "success": Metric(unit="%", better="higher")}
        return metrics | SEARCH_METRICS

    def check(self, setup: Setup) -> Checked:
        self.build_search(setup)
        if not setup.evaluation.rollouts:
            return Checked()
        if (task := setup.data.task) is None:
            raise InputError("evaluation.rollouts needs an environment: set data.environment")
        with closing(task.make()):
            return Checked()

    def evaluate(self, setup: Setup, model: State) -> Scores:
        data, settings = setup.data, setup.evaluation
        policy = partial(predict, self.trained_energy(setup, model), device=setup.device)
        scores = Scores({"action_error": _root_mean_square(policy(data.x_test) - data.y_test)})
        if settings.rollouts:
            ours = data.rollouts(policy, settings.episodes, settings.rollout_seed)
            random = data.random_rollouts(settings.episodes, settings.rollout_seed).returns.mean()
            scores.metrics["return"], scores.per_example["return"] = ours.returns.mean(), ours.returns
            if ours.successes is not None:
                scores.metrics["success"] = 100 * ours.successes.mean()
            expert = "" if data.expert_return is None else f", and the demonstrator {data.expert_return:.4g}"
            scores.notes.append(
                f"{data.name}: returns are means of {settings.episodes} simulated episodes. "
                f"Random actions get {random:.4g}{expert}."
            )
        else:
            constant = _root_mean_square(data.y_train.mean(0) - data.y_test)
            scores.notes.append(
                f"{data.name}: {data.episodes[0]} training, {data.episodes[1]} validation and "
                f"{data.episodes[2]} test episodes. The mean action has an error of {constant:.4g}."
            )
        scores.metrics |= model["metrics"]
        return scores


def _root_mean_square(errors: np.ndarray) -> float:
    return float(np.sqrt(np.square(errors, dtype=np.float64).mean()))
