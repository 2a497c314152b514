"""Demonstrations ready for behaviour cloning, and how a cloned policy is tried out."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ebmlab.control.actions import ActionRange
from ebmlab.control.rollouts import Policy, Rollouts, rollout
from ebmlab.control.tasks import Task
from ebmlab.data.digest import digest
from ebmlab.errors import InputError
from ebmlab.randomness import stream_seed


class Demonstration(NamedTuple):
    observations: NDArray[np.floating]
    actions: NDArray[np.floating]  # in [0, 1]


@dataclass(frozen=True, eq=False)
class EpisodeData:
    """Standardised observations `x_*` (steps, d) and actions `y_*` (steps, k) in [0, 1], all float32.

    No episode is in two parts. `episodes` counts those of the training, validation and test parts.
    `expert_return` is the demonstrator's mean return, where rewards are known.
    """

    name: str
    x_train: NDArray[np.float32]
    y_train: NDArray[np.float32]
    x_validation: NDArray[np.float32]
    y_validation: NDArray[np.float32]
    x_test: NDArray[np.float32]
    y_test: NDArray[np.float32]
    episodes: tuple[int, int, int]
    observation_mean: NDArray[np.float64]
    observation_scale: NDArray[np.float64]
    action_range: ActionRange
    task: Task | None
    expert_return: float | None
    digest: str

    def rollouts(self, policy: Policy, episodes: int, seed: int) -> Rollouts:
        """Run a policy that takes observations scaled like `x_train`, from states that no part has."""
        if self.task is None:
            raise InputError(f"{self.name} has no environment to run a policy in. Set environment.")

        def on_raw_observations(observations: NDArray[np.float32]) -> ArrayLike:
            return policy(_scaled(observations, self.observation_mean, self.observation_scale))

        return rollout(self.task, on_raw_observations, episodes, seed, action_range=self.action_range)

    def random_rollouts(self, episodes: int, seed: int) -> Rollouts:
        """Uniformly random actions, from the states that `rollouts` starts in with this seed."""
        generator = np.random.default_rng(stream_seed(seed, "random actions"))
        return self.rollouts(lambda x: generator.random((len(x), self.y_train.shape[1])), episodes, seed)


def split_episodes(
    name: str,
    episodes: Sequence[Demonstration],
    demonstrations: int | None,
    validation_share: float,
    test_share: float,
    seed: int,
) -> list[list[Demonstration]]:
    """Training, validation and test episodes. Fewer demonstrations are a subset, with the rest unmoved."""
    order = np.random.RandomState(stream_seed(seed, "episode split") % 2**32).permutation(len(episodes))
    test, validation = (max(1, round(share * len(episodes))) for share in (test_share, validation_share))
    left = len(episodes) - test - validation
    if left < (demonstrations or 1):
        raise InputError(
            f"{name} has {len(episodes)} episodes, of which {validation} go to validation and {test} to the "
            f"test: that leaves {max(left, 0)} for training, fewer than {demonstrations or 1}."
        )
    parts = order[test + validation :][:demonstrations], order[test : test + validation], order[:test]
    return [[episodes[index] for index in part] for part in parts]


def prepare(
    name: str,
    parts: Sequence[Sequence[Demonstration]],
    action_range: ActionRange,
    task: Task | None,
    expert_return: float | None,
) -> EpisodeData:
    from sklearn.preprocessing import StandardScaler  # slow to import

    observations = [np.concatenate([episode.observations for episode in part]) for part in parts]
    y = [np.concatenate([episode.actions for episode in part]).astype(np.float32) for part in parts]
    scaler = StandardScaler().fit(observations[0].astype(np.float64))
    # Scaling up what barely moved in the demonstrations would make any other value enormous.
    mean, scale = scaler.mean_, np.where(scaler.scale_ < 1e-6, 1, scaler.scale_)
    x = [_scaled(part, mean, scale) for part in observations]
    counts = len(parts[0]), len(parts[1]), len(parts[2])
    fingerprint = digest(*x, *y, mean, scale, action_range.low, action_range.high)
    arrays = x[0], y[0], x[1], y[1], x[2], y[2]
    return EpisodeData(name, *arrays, counts, mean, scale, action_range, task, expert_return, fingerprint)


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


def _scaled(observations: ArrayLike, mean: np.ndarray, scale: np.ndarray) -> NDArray[np.float32]:
    return ((np.asarray(observations) - mean) / scale).astype(np.float32)
