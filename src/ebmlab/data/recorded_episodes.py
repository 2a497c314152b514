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


@dataclass(frozen=True, kw_only=True)
class RecordedEpisodes:
    """Split recorded episodes, each as a whole. The subclasses document these settings."""

    kind: ClassVar[str] = "episode data"

    demonstrations: int | None = None
    validation_share: float = 0.2
    test_share: float = 0.2
    split_seed: int = 0

    def __post_init__(self) -> None:
        if self.demonstrations is not None and self.demonstrations < 1:
            raise InputError(f"demonstrations is {self.demonstrations}, but must be at least 1.")
        shares = (self.validation_share, self.test_share)
        if not (all(share > 0 for share in shares) and sum(shares) < 1):
            raise InputError(
                f"validation_share and test_share must be positive, with a sum below 1, but are {shares}."
            )

    def _prepare(
        self, name: str, arrays: Mapping[str, np.ndarray], action_range: ActionRange, task: Task | None
    ) -> EpisodeData:
        """Cut the arrays that `read_episodes` gives into episodes, and split and scale those."""
        ends = arrays["episode_ends"].astype(np.int64)
        observations = np.split(arrays["observations"].astype(np.float32), ends[:-1])
        actions = np.split(action_range.to_unit(arrays["actions"]), ends[:-1])
        episodes = list(map(Demonstration, observations, actions))
        expert_return = None
        if "rewards" in arrays:
            expert_return = float(arrays["rewards"].sum(dtype=np.float64) / len(episodes))
        return prepare(name, self._split(name, episodes), action_range, task, expert_return)

    def _split(self, name: str, episodes: Sequence[Demonstration]) -> list[list[Demonstration]]:
        """Return the training, validation and test episodes.

        Fewer `demonstrations` are a subset of more, and leave the held-out episodes as they are.
        """
        splits = self._assign(name, episodes)
        train, validation, test = splits["train"], splits["validation"], splits["test"]
        needed = self.demonstrations or 1
        if len(train) < needed:
            raise InputError(
                f"{name} has {len(episodes)} episodes, of which {len(validation)} go to validation and "
                f"{len(test)} to the test: that leaves {len(train)} for training, fewer than {needed}."
            )
        return [[episodes[i] for i in split] for split in (train[: self.demonstrations], validation, test)]

    def _assign(self, name: str, episodes: Sequence[Demonstration]) -> dict[str, np.ndarray]:
        """Return the indices of each split's episodes, as exact shares of a seeded shuffle."""
        count = len(episodes)
        random = np.random.RandomState(stream_seed(self.split_seed, "episode split") % 2**32)
        test_count = max(1, round(self.test_share * count))
        validation_count = max(1, round(self.validation_share * count))
        test, validation, train = np.split(
            random.permutation(count), [test_count, test_count + validation_count]
        )
        return {"train": train, "validation": validation, "test": test}


def read_episodes(path: Path) -> dict[str, np.ndarray]:
    """Read an npz file of episodes, and check that its arrays are finite and fit each other."""
    arrays = read_arrays(
        path,
        required=("observations", "actions", "episode_ends"),
        optional=("rewards", "action_low", "action_high"),
    )
    _check_shapes(path, arrays)
    for key, array in arrays.items():
        finite = np.abs(array) <= np.finfo(np.float32).max
        if not finite.all():
            raise InputError(
                f"{path}: {key}{np.argwhere(~finite)[0].tolist()} is not a finite float32 number."
            )
    if ("action_low" in arrays) != ("action_high" in arrays):
        raise InputError(f"{path} must hold both action_low and action_high, or neither.")
    _check_ends(path, arrays["episode_ends"], steps=len(arrays["observations"]))
    return arrays


def _check_shapes(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    observations, actions = arrays["observations"], arrays["actions"]
    if not all(array.ndim == 2 and array.size for array in (observations, actions)):
        raise InputError(
            f"{path}: observations and actions must be (steps, size) arrays, "
            f"not {observations.shape} and {actions.shape}."
        )
    steps = len(observations)
    action_size = actions.shape[1]
    allowed: dict[str, list[tuple[int, ...]]] = {
        "actions": [(steps, action_size)],
        "rewards": [(steps,), (steps, 1)],
        "action_low": [(action_size,), ()],
        "action_high": [(action_size,), ()],
    }
    for key, shapes in allowed.items():
        if key in arrays and arrays[key].shape not in shapes:
            raise InputError(f"{path}: {key} has shape {arrays[key].shape}, but needs {shapes[0]}.")


def _check_ends(path: Path, ends: np.ndarray, steps: int) -> None:
    whole_numbers = ends.ndim == 1 and ends.size and (ends % 1 == 0).all()
    if not (whole_numbers and ends[-1] == steps and (np.diff(ends.astype(float), prepend=0) > 0).all()):
        raise InputError(
            f"{path}: episode_ends must be whole numbers that rise to the number of steps, {steps}. "
            "Store np.cumsum of the episodes' lengths."
        )
