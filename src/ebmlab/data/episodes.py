"""Hold demonstrations for behaviour cloning, whatever their source."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ebmlab.control import ActionRange, Policy, Rollouts, Task, rollout
from ebmlab.errors import InputError
from ebmlab.files.arrays import digest
from ebmlab.files.preprocessing import Preprocessing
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
    purpose: str = "rollouts"  # with the seed, it chooses the states that rollouts start in

    def for_validation(self) -> "EpisodeData":
        """The set for tuning: the validation episodes replace the test ones, and rollouts start elsewhere."""
        x, y = self.x_validation, self.y_validation
        return replace(
            self, name=f"{self.name} (validation)", x_test=x, y_test=y, purpose="validation rollouts"
        )

    @property
    def preprocessing(self) -> Preprocessing:
        box = self.action_range
        low, high = (np.broadcast_to(end, self.y_train.shape[1:]) for end in (box.low, box.high))
        return Preprocessing(
            features=[f"observations[:, {i}]" for i in range(self.x_train.shape[1])],
            shift=self.observation_mean.tolist(),
            scale=self.observation_scale.tolist(),
            action_low=low.tolist(),
            action_high=high.tolist(),
        )

    def rollouts(self, policy: Policy, episodes: int, seed: int) -> Rollouts:
        """Run a policy that takes observations scaled like `x_train`, from states that no part has."""
        if self.task is None:
            raise InputError(f"{self.name} has no environment to run a policy in. Set environment.")

        def on_raw_observations(observations: NDArray[np.float32]) -> ArrayLike:
            return policy(_scaled(observations, self.observation_mean, self.observation_scale))

        return rollout(
            self.task,
            on_raw_observations,
            episodes,
            seed,
            purpose=self.purpose,
            action_range=self.action_range,
        )

    def random_rollouts(self, episodes: int, seed: int) -> Rollouts:
        """Uniformly random actions, from the states that `rollouts` starts in with this seed."""
        generator = np.random.default_rng(stream_seed(seed, "random actions"))
        return self.rollouts(lambda x: generator.random((len(x), self.y_train.shape[1])), episodes, seed)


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


def _scaled(observations: ArrayLike, mean: np.ndarray, scale: np.ndarray) -> NDArray[np.float32]:
    return ((np.asarray(observations) - mean) / scale).astype(np.float32)
