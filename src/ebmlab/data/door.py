"""Download and read the human demonstrations of the Adroit door task."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from ebmlab.control import ActionRange, Door
from ebmlab.data.episodes import EpisodeData
from ebmlab.data.recorded_episodes import RecordedEpisodes, read_episodes
from ebmlab.errors import InputError, MissingDataError
from ebmlab.files.download import download, matches

PICKLE = "door-v0_demos.pickle"
URL = (
    "https://raw.githubusercontent.com/aravindr93/hand_dapg/9a1de23df6574e1b94e1da742e3326eb1f61c013"
    f"/dapg/demonstrations/{PICKLE}"
)
CHECKSUM = "sha256:d6ec9a090261f901e5c9bf10082799e30c8d34c3f28aef4026e492a1aefc96c3"
SHAPES = {"observations": (6729, 39), "actions": (6729, 28), "rewards": (6729,), "episode_ends": (25,)}


@dataclass(frozen=True)
class DoorDemonstrations(RecordedEpisodes):
    """Load the 25 teleoperated episodes of the Adroit door task (Rajeswaran et al., 2018).

    Args:
        urls: Mirrors of the publisher's pickle. By default, the publisher's own address is used.
        demonstrations: How many episodes to train on. By default, all that are not held out.
        validation_share: The share of episodes to hold out for validation.
        test_share: The share of episodes to hold out for testing.
        split_seed: The seed that chooses the held-out episodes.

    Example:
        >>> data = DoorDemonstrations(demonstrations=10).load("data")
        >>> data.episodes
        (10, 5, 5)
    """

    provenance: ClassVar[tuple[str, ...]] = ("urls",)

    urls: Sequence[str] | None = None

    def load(self, data_dir: Path) -> EpisodeData:
        """Read, split and scale the episodes, and download them first if they are missing.

        Args:
            data_dir: The folder that holds `adroit/door.npz`, or else `adroit/door-v0_demos.pickle`.

        Returns:
            Standardised observations `x_train`, `x_validation` and `x_test`, shaped `(steps, 39)`, and the
            matching actions `y_*` in [0, 1], shaped `(steps, 28)`. Its `rollouts` method runs a policy.

        Raises:
            MissingDataError: The data is missing, and could not be downloaded.
            InputError: A file is damaged, or holds other data.
        """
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
        """Read the publisher's pickle, which belongs beside `archive`, into the arrays of an npz file."""
        alternative = f"You can also save the arrays {', '.join(SHAPES)} as {archive}."
        try:
            path = download(archive.with_name(PICKLE), [URL] if self.urls is None else self.urls, CHECKSUM)
        except MissingDataError as error:
            raise MissingDataError(f"{error} {alternative}") from None
        # A pickle can run code, so even one that was put there by hand must be the known file.
        if not matches(path, CHECKSUM):
            raise InputError(f"{path} has the wrong checksum and was not opened. Delete it. {alternative}")
        episodes = pickle.loads(path.read_bytes())
        arrays = {
            key: np.concatenate([episode[key] for episode in episodes]).astype(np.float32)
            for key in ("observations", "actions", "rewards")
        }
        return arrays | {"episode_ends": np.cumsum([len(episode["actions"]) for episode in episodes])}
