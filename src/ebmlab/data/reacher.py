"""Generate demonstrations with a scripted controller for Gymnasium's Reacher."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from ebmlab.control import MAX_EPISODES, ActionRange, Reacher, rollout
from ebmlab.data.episodes import Demonstration, EpisodeData, prepare
from ebmlab.errors import InputError


@dataclass(frozen=True)
class ScriptedReacher:
    """Episodes of `Reacher.scripted_policy`. Fewer demonstrations are the first of more."""

    kind: ClassVar[str] = "episode data"
    provenance: ClassVar[tuple[str, ...]] = ()

    demonstrations: int = 64
    validation_episodes: int = 25
    test_episodes: int = 50
    split_seed: int = 0

    def __post_init__(self) -> None:
        for setting in ("demonstrations", "validation_episodes", "test_episodes"):
            if not 1 <= (count := getattr(self, setting)) <= MAX_EPISODES:
                raise InputError(f"{setting} is {count}, but must be from 1 to {MAX_EPISODES}.")

    def load(self, data_dir: Path) -> EpisodeData:
        task = Reacher()
        counts = {
            "training": self.demonstrations,
            "validation": self.validation_episodes,
            "test": self.test_episodes,
        }
        runs = [
            rollout(task, task.scripted_policy, count, self.split_seed, purpose=f"{part} demonstrations")
            for part, count in counts.items()
        ]
        parts = [list(map(Demonstration, run.observations, run.actions)) for run in runs]
        # Held-out episodes only, so that the reference does not move with the number of demonstrations.
        expert = float(np.concatenate([run.returns for run in runs[1:]]).mean())
        return prepare("reacher_scripted", parts, ActionRange(-1, 1), task, expert)
