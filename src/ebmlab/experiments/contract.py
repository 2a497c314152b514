"""What an experiment is given, and what it must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from numpy.typing import NDArray

from ebmlab.experiments.learner import Learner
from ebmlab.records import Metric

State = dict[str, Any]  # only tensors and primitives, so that it loads with weights_only=True


@dataclass(frozen=True)
class Setup:
    """One run's checked settings and loaded data."""

    config: Mapping[str, Any]
    seed: int
    beta: float
    device: torch.device
    data: Any  # has a `name` and a `digest`
    evaluation: Any  # an instance of the experiment's `evaluation_settings`
    cache_dir: Path
    # build(group, **sizes): the selected option, given those of the sizes that its constructor takes
    build: Callable[..., Any]
    needed: Mapping[str, State] = field(default_factory=dict)  # models of `needs`; empty in `check`


class Driver(Protocol):
    advance: Callable[[float], None]  # shows what share is done, of fitting that takes no gradient steps

    def train(self, learner: Learner, stage: str = "train", until: float = 1.0) -> None:
        """Bring `learner` to its last step, from the stage's checkpoint if there is one.

        `until` is the share of the run's fitting that is done when this stage ends.
        """


@dataclass(frozen=True)
class Checked:
    """What a successful check learnt."""

    backend: str = "torch"
    evaluation_digest: str = ""  # of any files that scoring depends on


@dataclass(frozen=True)
class Picture:
    pixels: NDArray  # (height, width, 3) uint8
    columns: list[str] = field(default_factory=list)


@dataclass
class Scores:
    metrics: dict[str, float]
    notes: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)  # results that are not single numbers
    pictures: dict[str, Picture] = field(default_factory=dict)
    # For a metric that is a mean over test rows: each row's score, so that intervals cover them too.
    per_example: dict[str, NDArray] = field(default_factory=dict)
    # What figures are drawn from: a name for each set of named arrays.
    arrays: dict[str, dict[str, NDArray]] = field(default_factory=dict)


@dataclass(frozen=True)
class NoSettings:
    """For an experiment whose scoring has no settings."""


@dataclass(frozen=True, kw_only=True)
class Experiment(ABC):
    """The fields of a subclass are the `experiment.*` settings."""

    revision: ClassVar[int]  # raise it with any fix that changes results
    parts: ClassVar[Mapping[str, tuple[str, ...]]]  # each group that it uses, with the kinds that fit
    evaluation_settings: ClassVar[type] = NoSettings
    thorough: ClassVar[Mapping[str, Any]] = {}  # the evaluation settings that `ebmlab evaluate` changes
    sample_settings: ClassVar[tuple[str, ...]] = ()  # the evaluation settings that `sample` reads
    sample_defaults: ClassVar[Mapping[str, Any]] = {}  # and those that `ebmlab sample` changes

    name: str

    @abstractmethod
    def metrics(self, setup: Setup) -> dict[str, Metric]:
        """Every metric that `evaluate` will give. The first is the one that a study shows by default."""

    @abstractmethod
    def check(self, setup: Setup) -> Checked:
        """Try every part briefly, and raise `InputError` for whatever would fail later."""

    @abstractmethod
    def fit(self, setup: Setup, driver: Driver) -> State:
        """Train one model. It must not depend on `setup.evaluation`."""

    @abstractmethod
    def evaluate(self, setup: Setup, model: State) -> Scores:
        """Score what `fit` returned."""

    def sample(self, setup: Setup, model: State) -> Scores:
        """Pictures, arrays and notes for `ebmlab sample`, if the model draws any. `setup.data` is None."""
        raise NotImplementedError

    def needs(self, setup: Setup) -> dict[str, list[str]]:
        """The overrides of each run that must finish first, under its name in `setup.needed`."""
        return {}
