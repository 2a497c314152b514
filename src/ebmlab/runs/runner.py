"""Define the interface to all that differs between our experiments and a user's own LightningModule."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from ebmlab.errors import InputError
from ebmlab.runs.groups import Dataset
from ebmlab.scoring import Scores
from ebmlab.store.records import Config, Metric, Record, RunFolder
from ebmlab.training.checkpoints import State
from ebmlab.training.parts import Node

if TYPE_CHECKING:
    from ebmlab.runs.fit import Attempt

# These settings of the Trainer only show what it does.
DISPLAY_SETTINGS = ("enable_progress_bar", "enable_model_summary", "profiler", "detect_anomaly")


@dataclass(frozen=True)
class Findings:
    """Hold what a dry run found out."""

    metrics: dict[str, Metric] = field(default_factory=dict)
    backend: str = "torch"
    extractor_digest: str = ""
    needs: dict[str, list[str]] = field(default_factory=dict)  # the overrides of each prerequisite run


class Runner(ABC):
    """Check, train, score and load the model of one config. `runner_for` picks the subclass."""

    # A run's identity covers these two modules and what they import. The runner itself only delegates.
    training_module: ClassVar[str]
    scoring_module: ClassVar[str]

    def __init__(self, config: Config) -> None:
        self.config = config

    # Settings and identity.

    @abstractmethod
    def checked_nodes(self, groups: dict[str, Node], has_beta_callback: bool) -> dict[str, Node]:
        """Refuse the settings that cannot work, and return the checked `experiment` and `evaluation`.

        `groups` holds the selected option of each other group, including the trainer.
        """

    @abstractmethod
    def scoring_nodes(self) -> dict[str, Node]:
        """Return the nodes that say how the run is scored, under their dotted keys."""

    @abstractmethod
    def split_key(self) -> str | None:
        """Return the setting whose value `validation` keeps the run away from test data, if it has one."""

    def only_watches(self, callback: Node) -> bool:
        """Return whether one of Lightning's own monitors or checkpoints leaves the results alone."""
        return True

    def input_digests(self) -> dict[str, str]:
        """Return hashes of what the settings name besides files, such as a model on the hub."""
        return {}

    def thorough_evaluation(self) -> Mapping[str, object]:
        """Return the `evaluation.*` settings that `ebmlab evaluate` changes."""
        return {}

    def draws_samples(self) -> bool:
        return False

    # Data.

    @abstractmethod
    def data_key(self) -> object:
        """Return the settings that the data depends on, so that runs which share them read it once."""

    @abstractmethod
    def load_data(self) -> Dataset:
        """Read the data."""

    @abstractmethod
    def training_data(self, record: Record) -> Dataset:
        """Read the data of a finished run again, and refuse it if it has changed."""

    # The run itself.

    @abstractmethod
    def dry_run(self, dataset: Dataset, start: State | None, training: bool) -> Findings:
        """Build every part and try it briefly. `start` is the model of `init_from`."""

    def find_metrics(self) -> dict[str, Metric]:
        """Find the metrics by running the model, if `dry_run` could not name them."""
        return {}

    @abstractmethod
    def train_and_score(self, dataset: Dataset, attempt: "Attempt") -> Scores:
        """Train or resume, write model.pt, and score the model."""

    @abstractmethod
    def score(self, dataset: Dataset, folder: RunFolder, cache_dir: Path) -> Scores:
        """Score the folder's model.pt. Raise `RestoreError` if it does not give the trained model back."""

    @abstractmethod
    def read_model(self, folder: RunFolder, record: Record) -> State:
        """Return the content of the folder's model.pt, in today's format."""

    @abstractmethod
    def load(self, folder: RunFolder, record: Record) -> Any:
        """Return what `ebmlab.load` gives."""


def changed_data_error(record: Record, dataset: Dataset) -> InputError:
    """Explain that the data at hand is not what a finished run was trained on."""
    name = record.data["name"]
    found = "has changed" if dataset.name == name else f"is not at hand, and {dataset.name} is"
    return InputError(
        f"the run was trained on {name}, which {found}. "
        "Say where the original is, with data_dir= or data.path="
    )
