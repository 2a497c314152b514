"""Demonstrations for behaviour cloning: a user's file, the Adroit door, and a scripted Reacher."""

import pickle
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ebmlab.control import MAX_EPISODES, ActionRange, Door, Policy, Reacher, Rollouts, Task, rollout
from ebmlab.errors import InputError, MissingDataError
from ebmlab.files.arrays import digest
from ebmlab.files.download import download, matches
from ebmlab.files.preprocessing import Preprocessing
from ebmlab.files.tables.table import read_arrays
from ebmlab.randomness import stream_seed

PICKLE = "door-v0_demos.pickle"
URL = (
    "https://raw.githubusercontent.com/aravindr93/hand_dapg/9a1de23df6574e1b94e1da742e3326eb1f61c013"
    f"/dapg/demonstrations/{PICKLE}"
)
CHECKSUM = "sha256:d6ec9a090261f901e5c9bf10082799e30c8d34c3f28aef4026e492a1aefc96c3"
SHAPES = {"observations": (6729, 39), "actions": (6729, 28), "rewards": (6729,), "episode_ends": (25,)}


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


@dataclass(frozen=True)
class DoorDemonstrations(RecordedEpisodes):
    """25 teleoperated episodes, from `adroit/door.npz` or else from the publisher's pickle."""

    provenance: ClassVar[tuple[str, ...]] = ("urls",)

    urls: Sequence[str] | None = None

    def load(self, data_dir: Path) -> EpisodeData:
        archive = Path(data_dir) / "adroit" / "door.npz"
        arrays = read_episodes(archive) if archive.exists() else self._from_publisher(archive)
        for key, shape in SHAPES.items():
            if key not in arrays or arrays[key].shape != shape:
                raise InputError(
                    f"{archive} is not the Adroit door data, whose {key} have shape {shape}. "
                    "Replace it, or read it with data=file."
                )
        # Some recorded actions lie outside [-1, 1]. The simulator clipped them, and so do we.
        return self._prepare("door", arrays, ActionRange(-1, 1), Door())

    def _from_publisher(self, archive: Path) -> dict[str, np.ndarray]:
        other_way = f"An npz of {', '.join(SHAPES)} at {archive} serves as well."
        try:
            path = download(archive.with_name(PICKLE), [URL] if self.urls is None else self.urls, CHECKSUM)
        except MissingDataError as error:
            raise MissingDataError(f"{error} {other_way}") from None
        # A pickle can run code, so even one that was put there by hand must be the known file.
        if not matches(path, CHECKSUM):
            raise InputError(f"{path} has the wrong checksum and was not opened. Delete it. {other_way}")
        episodes = pickle.loads(path.read_bytes())
        arrays = {
            key: np.concatenate([episode[key] for episode in episodes]).astype(np.float32)
            for key in ("observations", "actions", "rewards")
        }
        return arrays | {"episode_ends": np.cumsum([len(episode["actions"]) for episode in episodes])}


@dataclass(frozen=True)
class ScriptedReacher:
    """Episodes of `Reacher.scripted_policy`. Fewer demonstrations are the first of more."""

    kind: ClassVar[str] = "episode data"
    provenance: ClassVar[tuple[str, ...]] = ()

    demonstrations: int = 64
    validation_episodes: int = 25
    test_episodes: int = 50
    split_seed: int = 0

    def __post_init__(self) -> None:
        for setting in ("demonstrations", "validation_episodes", "test_episodes"):
            if not 1 <= (count := getattr(self, setting)) <= MAX_EPISODES:
                raise InputError(f"{setting} is {count}, but must be from 1 to {MAX_EPISODES}.")

    def load(self, data_dir: Path) -> EpisodeData:
        task = Reacher()
        counts = {
            "training": self.demonstrations,
            "validation": self.validation_episodes,
            "test": self.test_episodes,
        }
        runs = [
            rollout(task, task.scripted_policy, count, self.split_seed, purpose=f"{part} demonstrations")
            for part, count in counts.items()
        ]
        parts = [list(map(Demonstration, run.observations, run.actions)) for run in runs]
        # Held-out episodes only, so that the reference does not move with the number of demonstrations.
        expert = float(np.concatenate([run.returns for run in runs[1:]]).mean())
        return prepare("reacher_scripted", parts, ActionRange(-1, 1), task, expert)
