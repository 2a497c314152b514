"""Define the base class of our LightningModules, which builds their parts, logs, and saves the model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from pytorch_lightning import LightningModule
from pytorch_lightning.utilities import move_data_to_device
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ebmlab.energies import nudge_weights
from ebmlab.errors import InputError, require_positive
from ebmlab.files.preprocessing import Preprocessing
from ebmlab.randomness import batch_indices, seeded
from ebmlab.store.records import CurveRow
from ebmlab.training.checkpoints import State
from ebmlab.training.parts import Node, build
from ebmlab.training.steps import Data, RateSchedule

Dataset = TypeVar("Dataset")  # what the `data` option loads
ADAM = {"_target_": "torch.optim.Adam", "fused": True}


@dataclass(eq=False, repr=False, kw_only=True)
class Experiment(LightningModule, ABC, Generic[Dataset]):
    """Train a model that is assembled from ebmlab's data, energies and losses.

    A subclass is a dataclass whose fields are the `experiment.*` settings. It needs `kinds`, `scoring`, a
    `steps` field, `datamodule` and `training_step`. The other hooks have defaults, which assume that the
    network is `self.energy`. docs/architecture.md has a whole example.

    Training is one epoch, so `batch_idx` is the step. Draw every random number from
    `stream(self.seed, purpose, step)`, and keep all that training changes in `state_dict()`. Runs that
    differ only in β then share their noise, and a resume is exact.

    Attributes:
        kinds: For each config group that the experiment needs, the kinds of option that fit it.
        scoring: The import path of its `Scoring`. It is not imported, so editing it never retrains a run.
        may_stop_early: Whether the model is still a result if a callback stops training before the end.
        takes_optimizer: Whether the `optimizer` group applies, with Adam as its default.
        trained: The content of model.pt, after `load_model`.
        inherited_rows: The hashes of the rows that the weights of `init_from` were trained on.
    """

    kinds: ClassVar[Mapping[str, tuple[str, ...]]]
    scoring: ClassVar[str]
    may_stop_early: ClassVar[bool] = True
    takes_optimizer: ClassVar[bool] = True

    name: str = ""
    placebo: bool = False
    log_every: int = 50
    # The run supplies these four as plain values, so `load_from_checkpoint` needs neither configs nor data.
    beta: float = 0.0
    seed: int = 0
    parts: dict[str, Node] = field(default_factory=dict)
    sizes: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__init__()
        self.save_hyperparameters()
        require_positive(log_every=self.log_every)
        self.trained: State = {}
        self.inherited_rows: NDArray[np.uint64] = np.zeros(0, np.uint64)
        self._is_dry_run = False
        self._row: CurveRow = {}  # what has been logged in this step, and not yet sent to the loggers
        self._reduced_names: set[str] = set()

    # The hooks that a subclass may override, in the order in which a run calls them.

    @classmethod
    def input_digests(cls, settings: Node) -> dict[str, str]:
        """Hash what a setting names, such as a hub model, so that it enters the run's identity."""
        return {}

    @classmethod
    def sizes_of(cls, dataset: Dataset) -> dict[str, Any]:
        """Return what the parts' constructors must know about the data. This becomes `self.sizes`."""
        return {}

    def start_from(self, model: State) -> None:
        """Take the weights from the model.pt of `init_from`."""
        self.load_model(model)
        self.trained = {}
        if self.placebo:
            nudge_weights(self)

    def splits(self, dataset: Dataset) -> Dataset:
        """Return the data as this run divides it. `datamodule` and the scoring get the result.

        Hold out any further split here, and not in `datamodule`, because the run next removes the held-out
        rows that `init_from` was trained on.
        """
        return dataset

    @abstractmethod
    def datamodule(self, dataset: Dataset, needed: Mapping[str, State]) -> Data:
        """Build the DataModule. `needed` maps each prerequisite run to its model, except in a dry run."""

    def check(self, data: Data) -> str:
        """Try every part briefly, before the run has a folder, and return the name of the backend.

        By default this takes one training step without an optimiser or a Trainer. The module is then
        discarded, so the step may change it.
        """
        self._is_dry_run = True
        self.training_step(move_data_to_device(data.batch(0), self.device), 0)
        return "torch"

    def refusals(self) -> dict[str, str]:
        """Return the config keys and groups that cannot work with these settings, each with the reason."""
        return {}

    def needs(self) -> dict[str, list[str]]:
        """Return the overrides of each run that must finish before this one, under a name for that run."""
        return {}

    def cache_in(self, folder: Path) -> None:
        """Take note of a folder for results that other runs can reuse. A dry run gets none."""

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """Train the energy with the selected optimiser, at the `learning_rate` field if there is one."""
        defaults = {"lr": self.learning_rate} if hasattr(self, "learning_rate") else {}
        return self.optimise(self.energy.parameters(), **defaults)  # type: ignore[union-attr]

    def rate_at(self, initial: float, step: int) -> float:
        """Return the learning rate of a step. This applies unless the config selects a scheduler."""
        return initial

    def validation_steps(self) -> Collection[int] | None:
        """Return the step counts after which to validate, or None to follow `trainer.val_check_interval`."""
        return None

    def kept_parameters(self) -> Iterable[Tensor]:
        """Return the weights that must stay finite. Otherwise the run has diverged."""
        return self.parameters()

    def model(self, curves: Sequence[CurveRow]) -> State:
        """Return what model.pt keeps: the weights, and whatever else the scoring reads from `trained`."""
        return {"energy": self.energy.state_dict()}  # type: ignore[union-attr]

    def preprocessing(self, dataset: Dataset) -> Preprocessing:
        """Return the data's names and scales, which model.pt keeps in order to read new inputs."""
        return getattr(dataset, "preprocessing", Preprocessing())

    def load_model(self, model: State) -> Self:
        """Load the weights of a model.pt, and keep its whole content as `self.trained`."""
        self.energy.load_state_dict(model["energy"])  # type: ignore[union-attr]
        self.trained = model
        return self

    # Helpers for a subclass to call.

    def build(self, group: str, **sizes: object) -> Any:
        """Build the option that the config selects in a group. It gets those `sizes` that it asks for."""
        return build(self.parts[group], group, **sizes)

    def build_energy(self, **sizes: object) -> Any:
        """Build the selected energy, with initial weights that depend only on the seed."""
        with seeded(self.seed, "initialisation"):
            return self.initialise(self.build("energy", **sizes))

    def initialise(self, energy: Any) -> Any:
        """Finish a newly built energy. For a placebo, this moves each weight by one ulp."""
        if self.placebo:
            if not (isinstance(energy, nn.Module) and list(energy.parameters())):
                raise InputError(f"a placebo moves the initial weights, and {type(energy).__name__} has none")
            nudge_weights(energy)
        return energy

    def batches(self, size: int, *tensors: Tensor) -> Callable[[int], list[Tensor]]:
        """Return a function from a step to that step's `size` rows of each tensor."""

        @lru_cache(maxsize=1)
        def on_device(device: Any) -> list[Tensor]:
            return [tensor.to(device) for tensor in tensors]

        def batch(step: int) -> list[Tensor]:
            rows = batch_indices(len(tensors[0]), size, self.seed, step, device=self.device)
            return [tensor[rows] for tensor in on_device(self.device)]

        return batch

    def optimise(self, weights: Iterable[Tensor], **defaults: object) -> OptimizerLRScheduler:
        """Build the selected optimiser and scheduler. `defaults` fills what the optimiser's config omits."""
        node = self.parts.get("optimizer", ADAM)
        if node.get("fused") and self.trainer.precision != "32-true":
            node = node | {"fused": False}  # Otherwise Lightning refuses to clip gradients.
        optimiser = build(node | {"_partial_": True}, "optimizer", **defaults)(weights)
        if "scheduler" in self.parts:
            lengths = dict.fromkeys(("T_max", "total_steps", "total_iters"), self.total_steps)
            make_scheduler = build(self.parts["scheduler"] | {"_partial_": True}, "scheduler", **lengths)
            scheduler = make_scheduler(optimiser)
        else:
            scheduler = RateSchedule(optimiser, self.rate_at)
        if isinstance(scheduler, ReduceLROnPlateau):
            raise InputError(
                "ReduceLROnPlateau cannot be the scheduler, because ours steps after every batch and gets no "
                "metric to watch"
            )
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    @property
    def total_steps(self) -> int:
        """Return the number of training steps, which is the `steps` field by default."""
        return self.steps  # type: ignore[return-value]

    def logs_at(self, step: int) -> bool:
        """Return whether to log in this step. Logging costs as much as a small network's whole step."""
        return step % self.log_every == 0 or step == self.total_steps - 1

    def log(self, name: str, value: Any, *arguments: Any, **options: Any) -> None:
        """Log as Lightning does, but give the loggers the value once, at this step and in full precision."""
        if self._is_dry_run:
            return
        if self.trainer.state.fn == "fit":
            if options.get("logger") is not False:
                if self.trainer.validating and name in self._row:
                    # It is logged for several validation batches, so Lightning must reduce it.
                    self._reduced_names.add(name)
                self._row[name] = float(value.detach() if isinstance(value, Tensor) else value)
            options["logger"] = False
        super().log(name, value, *arguments, **options)

    def log_image(self, name: str, pixels: NDArray[Any]) -> None:
        """Send a uint8 `(height, width, 3)` picture to each logger that takes pictures."""
        for logger in self.loggers:
            if hasattr(logger, "log_image"):
                logger.log_image(name, [pixels], step=self.trainer.fit_loop.batch_idx)

    # Lightning's hooks. A subclass that overrides one must call it too.

    def on_train_batch_end(self, outputs: object, batch: object, batch_idx: int) -> None:
        self._send_row()
        steps = self.validation_steps()
        if steps is not None:
            # Lightning knows only a fixed interval, so we set one that ends either now or never.
            self.trainer.val_check_batch = 1 if batch_idx + 1 in steps else self.total_steps + 1

    def on_validation_end(self) -> None:
        self._row |= {name: float(self.trainer.callback_metrics[name]) for name in self._reduced_names}
        self._reduced_names = set()
        self._send_row()

    def on_validation_model_eval(self) -> None:
        """Leave the modes alone. Each part sets its own, and some stay in one mode throughout."""

    def on_load_checkpoint(self, checkpoint: State) -> None:
        """Let `load_from_checkpoint` open both a model.pt and a training checkpoint."""
        if "loops" not in checkpoint:
            checkpoint["state_dict"] = self.load_model(checkpoint).state_dict()
            return
        # The submodules that are built from the data do not exist until `datamodule` has been called.
        checkpoint["state_dict"] = {
            key: value
            for key, value in checkpoint["state_dict"].items()
            if key == "_extra_state" or hasattr(self, key.partition(".")[0])
        }

    def _send_row(self) -> None:
        row = self._row
        if not row:
            return
        self._row = {}
        step = int(row.pop("step", self.trainer.fit_loop.batch_idx))
        for logger in self.loggers:
            logger.log_metrics(row, step)


def logged(curves: Sequence[CurveRow], name: str) -> list[float]:
    """Return every value that was logged under a name, in order."""
    return [row[name] for row in curves if name in row]
