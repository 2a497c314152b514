"""Generate demonstrations with a scripted controller for Gymnasium's Reacher."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from ebmlab.control import MAX_EPISODES, ActionRange, Reacher, Rollouts, rollout
from ebmlab.data.episodes import Demonstration, EpisodeData, prepare
from ebmlab.errors import InputError


@dataclass(frozen=True)
class ScriptedReacher:
    """Generate 50-step episodes of `Reacher.scripted_policy`. This needs the `control` extra.

    Args:
        demonstrations: The number of training episodes. Fewer are the first episodes of more.
        validation_episodes: The number of validation episodes.
        test_episodes: The number of test episodes.
        split_seed: The seed of the episodes' starting states.

    Example:
        >>> data = ScriptedReacher(4, validation_episodes=1, test_episodes=1).load(".")
        >>> data.x_train.shape, data.y_train.shape
        ((200, 10), (200, 2))
    """

    kind: ClassVar[str] = "episode data"
    provenance: ClassVar[tuple[str, ...]] = ()

    demonstrations: int = 64
    validation_episodes: int = 25
    test_episodes: int = 50
    split_seed: int = 0

    def __post_init__(self) -> None:
        for setting in ("demonstrations", "validation_episodes", "test_episodes"):
            count = getattr(self, setting)
            if not 1 <= count <= MAX_EPISODES:
                raise InputError(f"{setting} is {count}, but must be from 1 to {MAX_EPISODES}.")

    def load(self, data_dir: Path) -> EpisodeData:
        """Run the controller in the simulator.

        Args:
            data_dir: Unused, because no file is read.

        Returns:
            Standardised observations `x_train`, `x_validation` and `x_test`, shaped `(steps, 10)`, and the
            matching actions `y_*` in [0, 1], shaped `(steps, 2)`. Its `rollouts` method runs a policy.

        Raises:
            MissingDataError: The simulator is not installed.
        """
        task = Reacher()

        def demonstrate(count: int, purpose: str) -> Rollouts:
            return rollout(task, task.scripted_policy, count, self.split_seed, purpose=purpose)

        train = demonstrate(self.demonstrations, "training demonstrations")
        validation = demonstrate(self.validation_episodes, "validation demonstrations")
        test = demonstrate(self.test_episodes, "test demonstrations")
        splits = [
            list(map(Demonstration, run.observations, run.actions)) for run in (train, validation, test)
        ]
        # Only held-out episodes count, so that the expert's return does not depend on `demonstrations`.
        expert_return = float(np.concatenate([validation.returns, test.returns]).mean())
        return prepare("reacher_scripted", splits, ActionRange(-1, 1), task, expert_return)
