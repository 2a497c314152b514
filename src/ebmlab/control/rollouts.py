"""Episodes that run in step with each other, so that a policy is called once a step."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ebmlab.control.actions import ActionRange
from ebmlab.control.tasks import Task
from ebmlab.errors import DivergenceError, InputError
from ebmlab.randomness import stream_seed

Policy = Callable[[NDArray[np.float32]], ArrayLike]
MAX_EPISODES = 500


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
