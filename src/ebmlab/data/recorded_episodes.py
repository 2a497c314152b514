"""Read and split recorded episodes, as both the door data and a user's file need."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from ebmlab.control import ActionRange, Task
from ebmlab.data.episodes import Demonstration, EpisodeData, prepare
from ebmlab.errors import InputError
from ebmlab.files.npz import read_arrays
from ebmlab.randomness import stream_seed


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


@dataclass(frozen=True, kw_only=True)
class RecordedEpisodes:
    """The settings that recorded data share. `demonstrations=None` trains on all that are not held out."""

    kind: ClassVar[str] = "episode data"

    demonstrations: int | None = None
    validation_share: float = 0.2
    test_share: float = 0.2
    split_seed: int = 0

    def __post_init__(self) -> None:
        if self.demonstrations is not None and self.demonstrations < 1:
            raise InputError(f"demonstrations is {self.demonstrations}, but must be at least 1.")
        shares = self.validation_share, self.test_share
        if not (all(share > 0 for share in shares) and sum(shares) < 1):
            raise InputError(
                f"validation_share and test_share must be positive, with a sum below 1: {shares}."
            )

    def _prepare(
        self, name: str, arrays: Mapping[str, np.ndarray], action_range: ActionRange, task: Task | None
    ) -> EpisodeData:
        ends = arrays["episode_ends"].astype(np.int64)
        observations = np.split(arrays["observations"].astype(np.float32), ends[:-1])
        actions = np.split(action_range.to_unit(arrays["actions"]), ends[:-1])
        episodes = list(map(Demonstration, observations, actions))
        parts = split_episodes(
            name, episodes, self.demonstrations, self.validation_share, self.test_share, self.split_seed
        )
        expert = float(arrays["rewards"].sum(dtype=np.float64) / len(ends)) if "rewards" in arrays else None
        return prepare(name, parts, action_range, task, expert)


def read_episodes(path: Path) -> dict[str, np.ndarray]:
    arrays = read_arrays(
        path, ("observations", "actions", "episode_ends"), ("rewards", "action_low", "action_high")
    )
    observations, actions, ends = arrays["observations"], arrays["actions"], arrays["episode_ends"]
    if not all(array.ndim == 2 and array.size for array in (observations, actions)):
        raise InputError(
            f"{path}: observations and actions must be (steps, size) arrays, "
            f"not {observations.shape} and {actions.shape}."
        )
    steps, bounds = len(observations), ((), actions.shape[1:])
    allowed = {
        "actions": ((steps, actions.shape[1]),),
        "rewards": ((steps, 1), (steps,)),
        "action_low": bounds,
        "action_high": bounds,
    }
    for key, array in arrays.items():
        if array.shape not in allowed.get(key, (array.shape,)):
            raise InputError(f"{path}: {key} has shape {array.shape}, but needs {allowed[key][-1]}.")
        if (wrong := ~(np.abs(array) <= np.finfo(np.float32).max)).any():
            raise InputError(f"{path}: {key}{np.argwhere(wrong)[0].tolist()} is not a finite float32 number.")
    if ("action_low" in arrays) != ("action_high" in arrays):
        raise InputError(f"{path} must hold both action_low and action_high, or neither.")
    whole = ends.ndim == 1 and ends.size and (ends % 1 == 0).all()
    if not (whole and ends[-1] == steps and (np.diff(ends.astype(float), prepend=0) > 0).all()):
        raise InputError(
            f"{path}: episode_ends must be whole numbers that rise to the number of steps, {steps}: "
            "each is the row after an episode's last."
        )
    return arrays
