"""Hold demonstrations for behaviour cloning, whatever their source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ebmlab.control import ActionRange, Policy, Rollouts, Task, rollout
from ebmlab.data.splits import Hashes, hash_episode
from ebmlab.errors import InputError
from ebmlab.files.arrays import digest
from ebmlab.files.preprocessing import Preprocessing
from ebmlab.randomness import stream_seed

MIN_SCALE = 1e-6


class Demonstration(NamedTuple):
    """Hold one episode: raw observations `(steps, d)`, and actions `(steps, k)` mapped to [0, 1]."""

    observations: NDArray[np.floating]
    actions: NDArray[np.floating]


@dataclass(frozen=True, eq=False)
class EpisodeData:
    """Hold the steps of demonstrations in three splits. No episode is in two splits.

    Attributes:
        name: The name that records and reports show.
        x_train, x_validation, x_test: Standardised float32 observations, shaped `(steps, d)`.
        y_train, y_validation, y_test: Float32 actions mapped to [0, 1], shaped `(steps, k)`.
        episodes: The numbers of training, validation and test episodes.
        observation_mean, observation_scale: What standardised the observations, each shaped `(d,)`.
        action_range: The bounds of the actions, in the environment's units.
        task: The environment that policies run in, if there is one.
        expert_return: The demonstrator's mean return, if the rewards are known.
        digest: A hash of the arrays as they were loaded.
        purpose: The name of the random stream that chooses the rollouts' starting states.
        row_hashes: For each step, a uint64 hash of its episode's raw observations, under its split's name.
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
    purpose: str = "rollouts"
    row_hashes: Mapping[str, Hashes] = field(default_factory=dict)

    def for_validation(self) -> "EpisodeData":
        """Return the data for tuning, which tests on the validation episodes and on other starting states."""
        row_hashes = dict(self.row_hashes)
        if row_hashes:
            row_hashes["test"] = row_hashes["validation"]
        return replace(
            self,
            name=f"{self.name} (validation)",
            x_test=self.x_validation,
            y_test=self.y_validation,
            purpose="validation rollouts",
            row_hashes=row_hashes,
        )

    @property
    def preprocessing(self) -> Preprocessing:
        """Describe how observations and actions were scaled."""
        action_shape = self.y_train.shape[1:]
        return Preprocessing(
            features=[f"observations[:, {i}]" for i in range(self.x_train.shape[1])],
            shift=self.observation_mean.tolist(),
            scale=self.observation_scale.tolist(),
            action_low=np.broadcast_to(self.action_range.low, action_shape).tolist(),
            action_high=np.broadcast_to(self.action_range.high, action_shape).tolist(),
        )

    def rollouts(self, policy: Policy, episodes: int, seed: int) -> Rollouts:
        """Run a policy in the environment, from starting states that no demonstration has.

        Args:
            policy: A function from observations `(n, d)`, scaled like `x_train`, to actions `(n, k)`
                in [0, 1]. It gets a row for each episode that has not ended.
            episodes: The number of episodes to run.
            seed: The seed of the starting states. Policies that are given one seed can be paired.

        Returns:
            Each episode's observations, actions, return and success.
        """
        if self.task is None:
            raise InputError(f"{self.name} has no environment to run a policy in. Set environment.")

        def on_raw_observations(observations: NDArray[np.float32]) -> ArrayLike:
            return policy(_standardised(observations, self.observation_mean, self.observation_scale))

        return rollout(
            self.task,
            on_raw_observations,
            episodes,
            seed,
            purpose=self.purpose,
            action_range=self.action_range,
        )

    def random_rollouts(self, episodes: int, seed: int) -> Rollouts:
        """Run uniformly random actions, from the starting states that `rollouts` uses with this seed."""
        generator = np.random.default_rng(stream_seed(seed, "random actions"))
        return self.rollouts(lambda x: generator.random((len(x), self.y_train.shape[1])), episodes, seed)


def prepare(
    name: str,
    splits: Sequence[Sequence[Demonstration]],
    action_range: ActionRange,
    task: Task | None,
    expert_return: float | None,
) -> EpisodeData:
    """Join the training, validation and test episodes into arrays, standardised on the training ones."""
    from sklearn.preprocessing import StandardScaler  # slow to import

    train, validation, test = splits
    observations = [np.concatenate([episode.observations for episode in split]) for split in splits]
    actions = [np.concatenate([episode.actions for episode in split]) for split in splits]
    scaler = StandardScaler().fit(observations[0].astype(np.float64))
    mean = scaler.mean_
    # An observation that is nearly constant in training is not scaled up, or new values would be enormous.
    scale = np.where(scaler.scale_ < MIN_SCALE, 1, scaler.scale_)
    x = [_standardised(split, mean, scale) for split in observations]
    y = [split.astype(np.float32) for split in actions]
    return EpisodeData(
        name=name,
        x_train=x[0],
        y_train=y[0],
        x_validation=x[1],
        y_validation=y[1],
        x_test=x[2],
        y_test=y[2],
        episodes=(len(train), len(validation), len(test)),
        observation_mean=mean,
        observation_scale=scale,
        action_range=action_range,
        task=task,
        expert_return=expert_return,
        digest=digest(*x, *y, mean, scale, action_range.low, action_range.high),
        row_hashes={
            "train": _step_hashes(train),
            "validation": _step_hashes(validation),
            "test": _step_hashes(test),
        },
    )


def episode_hashes(episodes: Sequence[Demonstration]) -> Hashes:
    """Hash each episode by its observations. The actions are left out, because they are the labels."""
    return np.array([hash_episode(episode.observations) for episode in episodes], np.uint64)


def _step_hashes(episodes: Sequence[Demonstration]) -> Hashes:
    return np.repeat(episode_hashes(episodes), [len(episode.observations) for episode in episodes])


def _standardised(observations: ArrayLike, mean: np.ndarray, scale: np.ndarray) -> NDArray[np.float32]:
    return ((np.asarray(observations) - mean) / scale).astype(np.float32)
