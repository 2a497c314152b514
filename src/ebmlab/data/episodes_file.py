"""Read a user's episodes from an npz file."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import numpy as np

from ebmlab.control import ActionRange, Task
from ebmlab.data.episodes import Demonstration, EpisodeData, episode_hashes
from ebmlab.data.recorded_episodes import RecordedEpisodes, read_episodes
from ebmlab.data.splits import SplitBy, check_split_by, split_by_content
from ebmlab.errors import InputError


@dataclass(frozen=True)
class EpisodesFile(RecordedEpisodes):
    """Load your own demonstrations from an npz file.

    The file holds all episodes end to end, as `observations` `(steps, d)` and `actions` `(steps, k)`, and
    the cumulative sum of their lengths as `episode_ends`. It may also hold `rewards` `(steps,)`, and the
    bounds `action_low` and `action_high`, as numbers or shaped `(k,)`. The default bounds are -1 and 1.

    Args:
        path: The npz file.
        clip_actions: Whether to clip actions that lie outside the bounds. Otherwise they are an error.
        environment: The Gymnasium id of the environment to run policies in, if there is one.
        horizon: The number of steps in a rollout, in place of the environment's own limit.
        demonstrations: How many episodes to train on. By default, all that are not held out.
        validation_share: The share of episodes to hold out for validation.
        test_share: The share of episodes to hold out for testing.
        split_seed: The seed that chooses the held-out episodes.
        split_by: With "content", a hash of each episode's observations decides whether it is held out, so
            it stays on its side as the data changes, and the shares are approximate. With "position", the
            shares are exact, but any change to the data can move any episode.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(200, 3))
        >>> np.savez("walks.npz", observations=x, actions=np.tanh(x[:, :2]), episode_ends=range(20, 201, 20))
        >>> data = EpisodesFile("walks.npz", demonstrations=2).load(".")
        >>> data.x_train.shape, data.y_train.shape
        ((40, 3), (40, 2))
    """

    provenance: ClassVar[tuple[str, ...]] = ("path",)

    path: str
    clip_actions: bool = False
    environment: str | None = None
    horizon: int | None = None
    split_by: SplitBy = field(default="content", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_split_by(self.split_by)
        if self.horizon is not None and self.environment is None:
            raise InputError("horizon is the length of a rollout, so it needs environment to be set too.")

    def load(self, data_dir: Path) -> EpisodeData:
        """Read, split and scale the episodes.

        Args:
            data_dir: Unused, because `path` says where the file is.

        Returns:
            Standardised observations `x_train`, `x_validation` and `x_test`, shaped `(steps, d)`, and the
            matching actions `y_*` in [0, 1], shaped `(steps, k)`. Its `rollouts` method runs a policy.

        Raises:
            InputError: The file is missing or broken, or does not fit the environment.
        """
        path = Path(self.path).expanduser()
        arrays = read_episodes(path)
        action_range = ActionRange(arrays.get("action_low", -1), arrays.get("action_high", 1))
        if not self.clip_actions:
            _check_actions(path, arrays["actions"], action_range)
        task = Task(self.environment, self.horizon) if self.environment else None
        data = self._prepare(path.name, arrays, action_range, task)
        if task is not None:
            _check_task_fits(data, task)
        return data

    def _assign(self, name: str, episodes: Sequence[Demonstration]) -> dict[str, np.ndarray]:
        if self.split_by == "position":
            return super()._assign(name, episodes)
        shares = {"validation": self.validation_share, "test": self.test_share}
        return split_by_content(
            name, episode_hashes(episodes), shares, "episodes", self.split_seed, unit="episodes"
        )


def _check_actions(path: Path, actions: np.ndarray, bounds: ActionRange) -> None:
    """Refuse actions that lie outside their bounds by more than rounding explains."""
    tolerance = 1e-6 * (bounds.high - bounds.low)
    outside = (actions < bounds.low - tolerance) | (actions > bounds.high + tolerance)
    if outside.any():
        row, column = np.argwhere(outside)[0]
        raise InputError(
            f"{path}: actions[{row}, {column}] is {actions[row, column]:g}, outside its range. "
            "Store the true bounds as action_low and action_high, or set clip_actions."
        )


def _check_task_fits(data: EpisodeData, task: Task) -> None:
    """Refuse an environment whose observations or actions differ in size from the file's."""
    with closing(task.make()) as environment:
        needed = (environment.observation_space.shape[0], environment.action_space.shape[0])
    found = (data.x_train.shape[1], data.y_train.shape[1])
    if found != needed:
        raise InputError(
            f"{data.name} has {found[0]} observations and {found[1]} actions in each step, "
            f"but {task.environment} has {needed[0]} and {needed[1]}."
        )
