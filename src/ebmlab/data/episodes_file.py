"""Read a user's episodes from an npz file."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from ebmlab.control import ActionRange, Task
from ebmlab.data.episodes import EpisodeData
from ebmlab.data.recorded_episodes import RecordedEpisodes, read_episodes
from ebmlab.errors import InputError


def check_task_fits(data: EpisodeData) -> None:
    """Refuse a wrong environment now, not after training."""
    if data.task is not None:
        with closing(data.task.make()) as env:
            needed = env.observation_space.shape[0], env.action_space.shape[0]
        if (found := (data.x_train.shape[1], data.y_train.shape[1])) != needed:
            raise InputError(
                f"{data.name} has {found[0]} observations and {found[1]} actions a step, "
                f"but {data.task.environment} has {needed[0]} and {needed[1]}."
            )


@dataclass(frozen=True)
class EpisodesFile(RecordedEpisodes):
    """A user's npz of `observations`, `actions`, `episode_ends` and, optionally, `rewards`.

    Actions lie in [-1, 1] unless the file also holds `action_low` and `action_high`. Those outside are an
    error, unless `clip_actions` is set. `environment` is the Gymnasium id to run policies in.
    """

    provenance: ClassVar[tuple[str, ...]] = ("path",)

    path: str
    clip_actions: bool = False
    environment: str | None = None
    horizon: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.horizon is not None and self.environment is None:
            raise InputError("horizon is the length of a rollout, and so needs environment.")

    def load(self, data_dir: Path) -> EpisodeData:
        path = Path(self.path).expanduser()
        arrays = read_episodes(path)
        box = ActionRange(arrays.get("action_low", -1), arrays.get("action_high", 1))
        actions, rounding = arrays["actions"], 1e-6 * (box.high - box.low)
        outside = (actions < box.low - rounding) | (actions > box.high + rounding)
        if outside.any() and not self.clip_actions:
            row, column = np.argwhere(outside)[0]
            raise InputError(
                f"{path}: actions[{row}, {column}] is {actions[row, column]:g}, outside its range. "
                "Store the true bounds as action_low and action_high, or set clip_actions."
            )
        task = Task(self.environment, self.horizon) if self.environment else None
        data = self._prepare(path.name, arrays, box, task)
        check_task_fits(data)
        return data
