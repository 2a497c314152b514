"""Seeded rollouts of policies whose actions lie in [0, 1]^k. They need the `control` extra."""

import io
from collections.abc import Callable
from contextlib import ExitStack, closing, redirect_stderr
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ebmlab.errors import DivergenceError, InputError, MissingDataError
from ebmlab.randomness import stream_seed

__all__ = ["ActionRange", "Door", "Reacher", "Rollouts", "Task", "rollout"]

Array = NDArray[np.floating]
Policy = Callable[[NDArray[np.float32]], ArrayLike]
MAX_EPISODES = 500


class ActionRange:
    """The box from `low` to `high`, each a number or one number per action."""

    def __init__(self, low: ArrayLike, high: ArrayLike) -> None:
        self.low, self.high = np.asarray(low, np.float64), np.asarray(high, np.float64)
        if not (np.isfinite(self.high - self.low) & (self.low < self.high)).all():
            raise InputError(f"Actions need finite bounds with low below high, not {low!r} and {high!r}.")

    def to_unit(self, actions: ArrayLike) -> NDArray[np.float64]:
        """Actions outside the box are clipped, as a simulator clips them."""
        return np.clip((np.asarray(actions) - self.low) / (self.high - self.low), 0, 1)

    def from_unit(self, actions: ArrayLike) -> NDArray[np.float64]:
        return self.low + np.clip(np.asarray(actions), 0, 1) * (self.high - self.low)


@dataclass(frozen=True)
class Task:
    """A registered Gymnasium environment. `horizon` replaces its own limit on an episode's steps."""

    requires: ClassVar[tuple[str, ...]] = ("gymnasium",)

    environment: str
    horizon: int | None = None

    def __post_init__(self) -> None:
        if self.horizon is not None and self.horizon < 1:
            raise InputError(f"horizon is {self.horizon}, but must be at least 1.")

    @property
    def available(self) -> bool:
        """Whether the simulator is installed."""
        return all(map(find_spec, self.requires))

    def make(self) -> Any:
        if not self.available:
            raise MissingDataError(
                f"{self.environment} needs {' and '.join(self.requires)}, which come with the control extra: "
                "pip install -e '.[control]' in the checkout."
            )
        return self._make()

    def reward(self, env: Any, observation: Array, reward: float) -> float:
        """The reward of the step that led to `observation`; by default the environment's own."""
        return reward

    def success(self, observations: Array, infos: list[dict[str, Any]]) -> bool | None:
        """Whether an episode succeeded, or None if the task does not define it."""
        flags = [info[key] for info in infos for key in ("success", "is_success") if key in info]
        return bool(any(flags)) if flags else None

    def _make(self) -> Any:
        import gymnasium

        try:
            env = gymnasium.make(self.environment, max_episode_steps=self.horizon)
        except (gymnasium.error.Error, ImportError) as error:
            raise InputError(f"Gymnasium cannot make {self.environment!r}: {error}") from None
        spaces = env.observation_space, env.action_space
        if not all(isinstance(space, gymnasium.spaces.Box) and len(space.shape) == 1 for space in spaces):
            raise InputError(f"{self.environment} must have continuous vectors as observations and actions.")
        if env.spec is None or env.spec.max_episode_steps is None:
            raise InputError(f"{self.environment} sets no limit on an episode's steps. Set horizon.")
        return env


@dataclass(frozen=True)
class Door(Task):
    """The Adroit hand opens a door, and succeeds if the hinge ever reaches 1.35 rad.

    The horizon is the longest demonstration's: Gymnasium's 200 steps end before even the shortest.
    """

    requires: ClassVar[tuple[str, ...]] = ("gymnasium_robotics", "mujoco")
    HINGE: ClassVar[int] = 28
    PALM_TO_HANDLE: ClassVar[slice] = slice(35, 38)

    environment: str = "AdroitHandDoor"
    horizon: int = 300

    def reward(self, env: Any, observation: Array, reward: float) -> float:
        # The demonstrations' reward. Some Gymnasium-Robotics releases pay for distance from the handle.
        hinge = observation[self.HINGE]
        costs = np.linalg.norm(observation[self.PALM_TO_HANDLE]) + (hinge - 1.57) ** 2
        bonus = 2 * (hinge > 0.2) + 8 * (hinge > 1.0) + 10 * (hinge > 1.35)
        return float(bonus - 0.1 * costs - 1e-5 * np.square(env.unwrapped.data.qvel).sum())

    def success(self, observations: Array, infos: list[dict[str, Any]]) -> bool:
        return bool(observations[:, self.HINGE].max() >= 1.35)

    def _make(self) -> Any:
        from gymnasium.wrappers import TimeLimit

        # The import prints a notice about that change of reward, which does not affect us.
        with redirect_stderr(io.StringIO()):
            from gymnasium_robotics.envs.adroit_hand.adroit_door import AdroitHandDoorEnv
        return TimeLimit(AdroitHandDoorEnv(), self.horizon)


@dataclass(frozen=True)
class Reacher(Task):
    """A two-joint arm reaches for a target, and succeeds if its tip ends within 2 cm of it."""

    requires: ClassVar[tuple[str, ...]] = ("gymnasium", "mujoco")
    LINKS: ClassVar[tuple[float, float]] = (0.1, 0.11)
    STIFFNESS: ClassVar[float] = 0.2
    DAMPING: ClassVar[float] = 0.05

    environment: str = "Reacher-v5"
    horizon: int = 50

    def success(self, observations: Array, infos: list[dict[str, Any]]) -> bool:
        return bool(np.linalg.norm(observations[-1, 8:10]) < 0.02)

    def scripted_policy(self, observations: Array) -> Array:
        """Inverse kinematics with the elbow bent one way, then proportional-derivative control."""
        cosines, sines, target, velocities, _ = np.split(np.asarray(observations, np.float64), 5, axis=1)
        upper, lower = self.LINKS
        cosine = (np.square(target).sum(axis=1) - upper**2 - lower**2) / (2 * upper * lower)
        elbow = np.minimum(np.arccos(np.clip(cosine, -1, 1)), 3.0)  # the joint's limit
        bearing = np.arctan2(target[:, 1], target[:, 0])
        shoulder = bearing - np.arctan2(lower * np.sin(elbow), upper + lower * np.cos(elbow))
        errors = np.column_stack([shoulder, elbow]) - np.arctan2(sines, cosines)
        errors[:, 0] = (errors[:, 0] + np.pi) % (2 * np.pi) - np.pi  # the shoulder turns freely
        return np.clip((self.STIFFNESS * errors - self.DAMPING * velocities + 1) / 2, 0, 1)


@dataclass(frozen=True, eq=False)
class Rollouts:
    """One entry per episode. `successes` is None where the task does not define success.

    `observations[i][t]` is what the policy saw before it chose `actions[i][t]`, in [0, 1]^k.
    """

    returns: NDArray[np.float64]
    successes: NDArray[np.bool_] | None
    observations: list[NDArray[np.float32]]
    actions: list[NDArray[np.float32]]


def rollout(
    task: Task,
    policy: Policy,
    episodes: int,
    seed: int,
    *,
    purpose: str = "rollouts",
    action_range: ActionRange | None = None,
) -> Rollouts:
    """Run `policy`, which maps observations (n, d) to actions (n, k) in [0, 1], on the unfinished episodes.

    Episode i starts from a state that depends only on (seed, purpose, i), so policies can be paired.
    Actions are clipped, then mapped to `action_range`, by default the environment's own.
    """
    if not 1 <= episodes <= MAX_EPISODES:
        raise InputError(f"The number of episodes is {episodes}, but must be from 1 to {MAX_EPISODES}.")
    with ExitStack() as stack:
        running = everyone = [
            _Episode(task, stack.enter_context(closing(task.make())), stream_seed(seed, purpose, index))
            for index in range(episodes)
        ]
        space = everyone[0].env.action_space
        action_range = action_range or ActionRange(space.low, space.high)
        while running:
            observations = np.array([episode.observations[-1] for episode in running], np.float32)
            actions = _checked(policy(observations), (len(running), *space.shape))
            for episode, unit, action in zip(running, actions, action_range.from_unit(actions), strict=True):
                episode.step(unit, action.astype(space.dtype))
            running = [episode for episode in running if not episode.over]
    successes = [task.success(np.array(episode.observations), episode.infos) for episode in everyone]
    return Rollouts(
        np.array([episode.total for episode in everyone]),
        None if all(success is None for success in successes) else np.array(successes, bool),
        [np.array(episode.observations[:-1], np.float32) for episode in everyone],
        [np.array(episode.actions, np.float32) for episode in everyone],
    )


def _checked(output: ArrayLike, shape: tuple[int, ...]) -> NDArray[np.float64]:
    actions = np.asarray(output).astype(np.float64)
    if actions.shape != shape:
        raise InputError(f"The policy gave actions of shape {actions.shape}, but the task needs {shape}.")
    if not np.isfinite(actions).all():
        raise DivergenceError("The policy gave an action that is not finite.")
    return actions.clip(0, 1)


class _Episode:
    def __init__(self, task: Task, env: Any, seed: int) -> None:
        self.task, self.env = task, env
        self.observations = [np.array(env.reset(seed=seed)[0])]
        self.actions: list[np.ndarray] = []
        self.infos: list[dict[str, Any]] = []
        self.total, self.over = 0.0, False

    def step(self, unit: np.ndarray, action: np.ndarray) -> None:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.observations.append(np.array(observation))
        self.actions.append(unit)
        self.infos.append(info)
        self.total += self.task.reward(self.env, observation, float(reward))
        self.over = terminated or truncated
