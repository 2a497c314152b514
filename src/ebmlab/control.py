"""Run a policy in a simulator, from seeded starting states. This needs the `control` extra.

A policy maps a NumPy array of n observations, with shape `(n, d)`, to actions of shape `(n, k)`. Each
coordinate of an action lies in [0, 1], and an `ActionRange` maps it to the simulator's own units.
"""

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
    """Convert actions between a simulator's limits and the unit interval.

    Args:
        low: The lower limit, as one number or as one for each of the k coordinates of an action.
        high: The upper limit, in the same form. Both must be finite, with `low` below `high`.

    Example:
        >>> limits = ActionRange(low=-2, high=2)
        >>> limits.to_unit([-2, 1]).tolist()
        [0.0, 0.75]
        >>> limits.from_unit([0, 0.75]).tolist()
        [-2.0, 1.0]
    """

    def __init__(self, low: ArrayLike, high: ArrayLike) -> None:
        self.low = np.asarray(low, np.float64)
        self.high = np.asarray(high, np.float64)
        if not (np.isfinite(self.high - self.low) & (self.low < self.high)).all():
            raise InputError(f"Actions need finite bounds with low below high, not {low!r} and {high!r}.")

    def to_unit(self, actions: ArrayLike) -> NDArray[np.float64]:
        """Map the simulator's actions to [0, 1].

        Args:
            actions: Shape `(..., k)`. Values outside the limits are clipped, as a simulator clips them.

        Returns:
            The actions in [0, 1], with the same shape.
        """
        return np.clip((np.asarray(actions) - self.low) / (self.high - self.low), 0, 1)

    def from_unit(self, actions: ArrayLike) -> NDArray[np.float64]:
        """Map actions in [0, 1] to the simulator's units.

        Args:
            actions: Shape `(..., k)`. Values outside [0, 1] are clipped.

        Returns:
            The actions between `low` and `high`, with the same shape.
        """
        return self.low + np.clip(np.asarray(actions), 0, 1) * (self.high - self.low)


@dataclass(frozen=True)
class Task:
    """Describe a Gymnasium environment in which `rollout` can run a policy.

    Its observations and its actions must be continuous vectors. A subclass can redefine `reward` and
    `success`.

    Args:
        environment: The name under which the environment is registered, such as "InvertedPendulum-v5".
        horizon: The largest number of steps in an episode. By default it is the environment's own limit.
    """

    requires: ClassVar[tuple[str, ...]] = ("gymnasium",)  # the packages that the simulator needs

    environment: str
    horizon: int | None = None

    def __post_init__(self) -> None:
        if self.horizon is not None and self.horizon < 1:
            raise InputError(f"horizon is {self.horizon}, but must be at least 1.")

    @property
    def available(self) -> bool:
        """Tell whether the simulator is installed."""
        return all(find_spec(package) for package in self.requires)

    def make(self) -> Any:
        """Create a new instance of the environment, which the caller should close.

        Returns:
            A `gymnasium.Env`. If the simulator is not installed, this raises `MissingDataError`.
        """
        if not self.available:
            raise MissingDataError(
                f"{self.environment} needs {' and '.join(self.requires)}. To install the control extra, run "
                "pip install -e '.[control]' in the checkout."
            )
        return self._make()

    def reward(self, env: Any, observation: Array, reward: float) -> float:
        """Compute the reward of one step. By default it is the environment's own.

        Args:
            env: The environment, just after the step.
            observation: The observation that the step led to, with shape `(d,)`.
            reward: The reward that the environment gave.

        Returns:
            The reward that counts towards the episode's return.
        """
        return reward

    def success(self, observations: Array, infos: list[dict[str, Any]]) -> bool | None:
        """Decide whether an episode succeeded.

        Args:
            observations: The observations of an episode of T steps, with shape `(T + 1, d)`.
            infos: The T dictionaries that the environment's steps returned.

        Returns:
            Whether any step reported "success" or "is_success" as true, or None if no step had either key.
        """
        flags = [info[key] for info in infos for key in ("success", "is_success") if key in info]
        return bool(any(flags)) if flags else None

    def _make(self) -> Any:
        import gymnasium

        try:
            env = gymnasium.make(self.environment, max_episode_steps=self.horizon)
        except (gymnasium.error.Error, ImportError) as error:
            raise InputError(f"Gymnasium cannot make {self.environment!r}: {error}") from None
        spaces = (env.observation_space, env.action_space)
        if not all(isinstance(space, gymnasium.spaces.Box) and len(space.shape) == 1 for space in spaces):
            raise InputError(f"{self.environment} must have continuous vectors as observations and actions.")
        if env.spec is None or env.spec.max_episode_steps is None:
            raise InputError(f"{self.environment} sets no limit on an episode's steps. Set horizon.")
        return env


@dataclass(frozen=True)
class Door(Task):
    """Simulate the Adroit task in which a robot hand opens a door.

    An observation has 39 coordinates, and an action has 28.

    Args:
        environment: The name that messages show. The simulator is always Gymnasium-Robotics' Adroit door.
        horizon: The number of steps in an episode. The default is the length of the longest demonstration,
            because Gymnasium's limit of 200 steps would cut off even the shortest.
    """

    requires: ClassVar[tuple[str, ...]] = ("gymnasium_robotics", "mujoco")
    # An observation holds the hinge's angle and the vector from the palm to the handle at these indices.
    HINGE: ClassVar[int] = 28
    PALM_TO_HANDLE: ClassVar[slice] = slice(35, 38)
    OPEN_ANGLE: ClassVar[float] = 1.35  # in radians

    environment: str = "AdroitHandDoor"
    horizon: int = 300

    def reward(self, env: Any, observation: Array, reward: float) -> float:
        """Compute the reward with which the demonstrations were recorded.

        The environment's own reward is ignored, because some releases of Gymnasium-Robotics reward the hand
        for being far from the handle. The arguments and the result are those of `Task.reward`.
        """
        angle = observation[self.HINGE]
        costs = np.linalg.norm(observation[self.PALM_TO_HANDLE]) + (angle - 1.57) ** 2
        bonus = 0
        if angle > 0.2:
            bonus += 2
        if angle > 1.0:
            bonus += 8
        if angle > self.OPEN_ANGLE:
            bonus += 10
        return float(bonus - 0.1 * costs - 1e-5 * np.square(env.unwrapped.data.qvel).sum())

    def success(self, observations: Array, infos: list[dict[str, Any]]) -> bool:
        """Decide whether the door was opened.

        Args:
            observations: The observations of an episode of T steps, with shape `(T + 1, 39)`.
            infos: The environment's dictionaries, which are not used.

        Returns:
            Whether the hinge reached 1.35 radians at any time.
        """
        return bool(observations[:, self.HINGE].max() >= self.OPEN_ANGLE)

    def _make(self) -> Any:
        from gymnasium.wrappers import TimeLimit

        # The import prints a notice that the reward has changed. We compute the reward ourselves.
        with redirect_stderr(io.StringIO()):
            from gymnasium_robotics.envs.adroit_hand.adroit_door import AdroitHandDoorEnv
        return TimeLimit(AdroitHandDoorEnv(), self.horizon)


@dataclass(frozen=True)
class Reacher(Task):
    """Simulate the MuJoCo task in which an arm with two joints reaches for a target.

    An observation has 10 coordinates, and an action has 2.

    Args:
        environment: The name of the Gymnasium environment.
        horizon: The number of steps in an episode.
    """

    requires: ClassVar[tuple[str, ...]] = ("gymnasium", "mujoco")
    LINKS: ClassVar[tuple[float, float]] = (0.1, 0.11)  # the lengths of the upper and lower arm, in metres
    TIP_TO_TARGET: ClassVar[slice] = slice(8, 10)  # where an observation holds this vector
    # These are the gains of the scripted controller.
    STIFFNESS: ClassVar[float] = 0.2
    DAMPING: ClassVar[float] = 0.05

    environment: str = "Reacher-v5"
    horizon: int = 50

    def success(self, observations: Array, infos: list[dict[str, Any]]) -> bool:
        """Decide whether the arm reached the target.

        Args:
            observations: The observations of an episode of T steps, with shape `(T + 1, 10)`.
            infos: The environment's dictionaries, which are not used.

        Returns:
            Whether the arm's tip ended within 2 cm of the target.
        """
        return bool(np.linalg.norm(observations[-1, self.TIP_TO_TARGET]) < 0.02)

    def scripted_policy(self, observations: Array) -> Array:
        """Choose actions with a scripted controller, which serves as the expert.

        Inverse kinematics gives the joint angles that reach the target, with the elbow always bent the same
        way. Proportional-derivative control then moves the joints there.

        Args:
            observations: Shape `(n, 10)`.

        Returns:
            Actions in [0, 1], with shape `(n, 2)`.
        """
        cosines, sines, target, velocities, _ = np.split(np.asarray(observations, np.float64), 5, axis=1)
        upper, lower = self.LINKS
        elbow_cosine = (np.square(target).sum(axis=1) - upper**2 - lower**2) / (2 * upper * lower)
        elbow = np.minimum(np.arccos(np.clip(elbow_cosine, -1, 1)), 3.0)  # the joint stops at 3 radians
        bearing = np.arctan2(target[:, 1], target[:, 0])
        shoulder = bearing - np.arctan2(lower * np.sin(elbow), upper + lower * np.cos(elbow))
        errors = np.column_stack([shoulder, elbow]) - np.arctan2(sines, cosines)
        # The shoulder turns freely, so it takes the shorter way round.
        errors[:, 0] = (errors[:, 0] + np.pi) % (2 * np.pi) - np.pi
        torques = self.STIFFNESS * errors - self.DAMPING * velocities
        return np.clip((torques + 1) / 2, 0, 1)


@dataclass(frozen=True, eq=False)
class Rollouts:
    """Hold the episodes that `rollout` ran. Each field has one entry for each episode.

    Args:
        returns: The sum of each episode's rewards, with shape `(episodes,)`.
        successes: Whether each episode succeeded, with shape `(episodes,)`. It is None if the task does not
            define success.
        observations: An array of shape `(T, d)` for each episode of T steps. `observations[i][t]` is what
            the policy saw before it chose `actions[i][t]`.
        actions: An array of shape `(T, k)` for each episode, with values in [0, 1].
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
    """Run a policy for several episodes side by side.

    Episode i starts from a state that depends only on (seed, purpose, i). Two policies that are run with the
    same seed therefore face the same starts, and their results can be compared in pairs.

    Args:
        task: The environment.
        policy: A function from float32 observations of shape `(n, d)` to actions of shape `(n, k)`, which
            are clipped to [0, 1]. At each step it is called once, on the n episodes that have not ended.
        episodes: The number of episodes, from 1 to 500.
        seed: The seed of the starting states.
        purpose: A name for this set of episodes. Another name gives other starts from the same seed.
        action_range: The limits to which actions in [0, 1] are mapped. By default they are the
            environment's own.

    Returns:
        The return, success, observations and actions of each episode.

    Example:
        >>> task = Reacher()
        >>> result = rollout(task, task.scripted_policy, episodes=3, seed=0)
        >>> result.returns.shape, result.actions[0].shape
        ((3,), (50, 2))
    """
    if not 1 <= episodes <= MAX_EPISODES:
        raise InputError(f"The number of episodes is {episodes}, but must be from 1 to {MAX_EPISODES}.")
    with ExitStack() as stack:
        all_episodes = []
        for index in range(episodes):
            env = stack.enter_context(closing(task.make()))
            all_episodes.append(_Episode(task, env, stream_seed(seed, purpose, index)))
        space = all_episodes[0].env.action_space
        action_range = action_range or ActionRange(space.low, space.high)
        running = all_episodes
        while running:
            observations = np.array([episode.observations[-1] for episode in running], np.float32)
            unit_actions = _checked_actions(policy(observations), (len(running), *space.shape))
            actions = action_range.from_unit(unit_actions)
            for episode, unit_action, action in zip(running, unit_actions, actions, strict=True):
                episode.step(unit_action, action.astype(space.dtype))
            running = [episode for episode in running if not episode.done]
    successes = [task.success(np.array(episode.observations), episode.infos) for episode in all_episodes]
    defines_success = any(success is not None for success in successes)
    return Rollouts(
        returns=np.array([episode.total_reward for episode in all_episodes]),
        successes=np.array(successes, bool) if defines_success else None,
        observations=[np.array(episode.observations[:-1], np.float32) for episode in all_episodes],
        actions=[np.array(episode.actions, np.float32) for episode in all_episodes],
    )


def _checked_actions(output: ArrayLike, shape: tuple[int, ...]) -> NDArray[np.float64]:
    """Check that a policy's output has `shape` and is finite, and clip it to [0, 1]."""
    actions = np.asarray(output).astype(np.float64)
    if actions.shape != shape:
        raise InputError(f"The policy gave actions of shape {actions.shape}, but the task needs {shape}.")
    if not np.isfinite(actions).all():
        raise DivergenceError("The policy gave an action that is not finite.")
    return actions.clip(0, 1)


class _Episode:
    """Step one environment, and record everything that happens in it after its reset."""

    def __init__(self, task: Task, env: Any, seed: int) -> None:
        self.task = task
        self.env = env
        first_observation, _ = env.reset(seed=seed)
        self.observations = [np.array(first_observation)]
        self.actions: list[np.ndarray] = []
        self.infos: list[dict[str, Any]] = []
        self.total_reward = 0.0
        self.done = False

    def step(self, unit_action: np.ndarray, action: np.ndarray) -> None:
        """Take `action` in the environment, and record it in its form in [0, 1], `unit_action`."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.observations.append(np.array(observation))
        self.actions.append(unit_action)
        self.infos.append(info)
        self.total_reward += self.task.reward(self.env, observation, float(reward))
        self.done = terminated or truncated
