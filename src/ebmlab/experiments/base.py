"""What our LightningModules share: parts from the config, an optimiser, logging and the trained model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

from numpy.typing import NDArray
from pytorch_lightning import LightningModule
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
    """A subclass's fields are the `experiment.*` settings. Training is one epoch, so `batch_idx` is the step.

    Draw every random number from `stream(self.seed, purpose, step)`, and keep all that training changes in
    `state_dict()`. Runs that differ only in β then share their noise, and a resume is exact.
    """

    kinds: ClassVar[Mapping[str, tuple[str, ...]]]  # each group that it needs, with the kinds that fit
    scoring: ClassVar[str]  # the path of its `Scoring`: not imported here, so that editing it never retrains
    may_stop_early: ClassVar[bool] = True
    takes_optimizer: ClassVar[bool] = True

    name: str = ""
    placebo: bool = False
    log_every: int = 50
    # The run gives these four, as plain values, so `load_from_checkpoint` needs neither configs nor data.
    beta: float = 0.0
    seed: int = 0
    parts: dict[str, Node] = field(default_factory=dict)
    sizes: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__init__()
        self.save_hyperparameters()
        require_positive(log_every=self.log_every)
        self.trained: State = {}
        self._row: CurveRow = {}
        self._reduced: set[str] = set()

    # What an experiment says about itself.

    @classmethod
    @abstractmethod
    def sizes_of(cls, dataset: Dataset) -> dict[str, Any]:
        """What the parts' constructors must know of the data."""

    @abstractmethod
    def datamodule(self, dataset: Dataset, needed: Mapping[str, State]) -> Data:
        """Its batches. `needed` has the models of the runs that it `needs`, except in a trial."""

    @abstractmethod
    def check(self, data: Data) -> str:
        """Try every part briefly, raise `InputError` for what would fail later, and name the backend."""

    @abstractmethod
    def model(self, curves: Sequence[CurveRow]) -> State:
        """What model.pt keeps after training: the weights under `energy`, and what scoring reads."""

    def needs(self) -> dict[str, list[str]]:
        """The overrides of each run that must finish first."""
        return {}

    def preprocessing(self, dataset: Dataset) -> Preprocessing:
        """What model.pt keeps of the data's names and scales."""
        return getattr(dataset, "preprocessing", Preprocessing())

    def start_from(self, model: State) -> None:
        """Take the weights of `init_from`'s model.pt, before `datamodule`."""
        self.load_model(model).trained = {}
        if self.placebo:
            nudge_weights(self)

    def validation_steps(self) -> Collection[int] | None:
        """After how many steps it validates. None leaves that to `trainer.val_check_interval`."""
        return None

    def refusals(self) -> dict[str, str]:
        """The keys and groups of the config that cannot work with these settings, each with the reason."""
        return {}

    @classmethod
    def input_digests(cls, settings: Node) -> dict[str, str]:
        """For a run's identity: a digest of what a setting names, such as a hub model, by that setting."""
        return {}

    def cache_in(self, folder: Path) -> None:
        """Where it may keep what other runs can use too. A trial gets no such place."""

    def rate_at(self, initial: float, step: int) -> float:
        return initial

    # What it may use.

    def build(self, group: str, **sizes: object) -> Any:
        """The option that the config selects in a group."""
        return build(self.parts[group], group, **sizes)

    def build_energy(self, **sizes: object) -> Any:
        with seeded(self.seed, "initialisation"):
            return self.initialise(self.build("energy", **sizes))

    def initialise(self, energy: Any) -> Any:
        if self.placebo:
            if not (isinstance(energy, nn.Module) and list(energy.parameters())):
                raise InputError(f"a placebo moves the initial weights, and {type(energy).__name__} has none")
            nudge_weights(energy)
        return energy

    def batches(self, size: int, *tensors: Tensor) -> Callable[[int], list[Tensor]]:
        """Gives a step's rows of each tensor, which move to the module's device once."""
        held = lru_cache(1)(lambda device: [tensor.to(device) for tensor in tensors])

        def batch(step: int) -> list[Tensor]:
            rows = batch_indices(len(tensors[0]), size, self.seed, step, device=self.device)
            return [tensor[rows] for tensor in held(self.device)]

        return batch

    def optimise(self, weights: Iterable[Tensor], **defaults: object) -> OptimizerLRScheduler:
        """The selected optimiser, with the selected scheduler or else `rate_at`."""
        node = self.parts.get("optimizer", ADAM)
        if node.get("fused") and self.trainer.precision != "32-true":
            node = node | {"fused": False}  # or Lightning refuses to clip gradients
        optimiser = build(node | {"_partial_": True}, "optimizer", **defaults)(weights)
        if "scheduler" in self.parts:
            lengths = dict.fromkeys(("T_max", "total_steps", "total_iters"), self.total_steps)
            scheduler = build(self.parts["scheduler"] | {"_partial_": True}, "scheduler", **lengths)(
                optimiser
            )
        else:
            scheduler = RateSchedule(optimiser, self.rate_at)
        if isinstance(scheduler, ReduceLROnPlateau):
            raise InputError("scheduler: it is stepped with every batch, and gets no metric to watch")
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    @property
    def total_steps(self) -> int:
        return self.steps  # type: ignore[return-value]

    def logs_at(self, step: int) -> bool:
        """Log at these steps only: `self.log` costs as much as a small network's step."""
        return step % self.log_every == 0 or step == self.total_steps - 1

    def log(self, name: str, value: Any, *arguments: Any, **options: Any) -> None:
        """Lightning's, but the loggers get the value at this very step, in full precision, and only once."""
        if self.trainer.state.fn != "fit":
            return super().log(name, value, *arguments, **options)
        if options.pop("logger", None) is not False:
            # What is logged for each batch of a validation is left to Lightning to reduce.
            self._reduced |= {name} if name in self._row and self.trainer.validating else set()
            self._row[name] = float(value.detach() if isinstance(value, Tensor) else value)
        options["logger"] = False
        return super().log(name, value, *arguments, **options)

    def log_image(self, name: str, pixels: NDArray[Any]) -> None:
        for logger in self.loggers:
            if hasattr(logger, "log_image"):
                logger.log_image(name, [pixels], step=self.trainer.fit_loop.batch_idx)

    def load_model(self, model: State) -> Self:
        """Take the weights of a model.pt. The rest of it is then `self.trained`."""
        self.energy.load_state_dict(model["energy"])  # type: ignore[union-attr]
        self.trained = model
        return self

    def kept_parameters(self) -> Iterable[Tensor]:
        """The weights that must stay finite."""
        return self.parameters()

    # Lightning's hooks. A subclass that overrides one calls it too.

    def on_train_batch_end(self, outputs: object, batch: object, batch_idx: int) -> None:
        self._send_row()
        if (steps := self.validation_steps()) is not None:
            # An interval cannot say where tasks end, nor that the last step counts too.
            self.trainer.val_check_batch = 1 if batch_idx + 1 in steps else self.total_steps + 1

    def on_validation_end(self) -> None:
        self._row |= {name: float(self.trainer.callback_metrics[name]) for name in self._reduced}
        self._reduced = set()
        self._send_row()

    def on_validation_model_eval(self) -> None:
        """Each part sets its own mode for validating, and some stay in one mode throughout."""

    def on_load_checkpoint(self, checkpoint: State) -> None:
        if "loops" not in checkpoint:  # a model.pt
            checkpoint["state_dict"] = self.load_model(checkpoint).state_dict()
            return
        # Until `datamodule` is called, there is none of what is built from the data.
        checkpoint["state_dict"] = {
            key: value
            for key, value in checkpoint["state_dict"].items()
            if key == "_extra_state" or hasattr(self, key.partition(".")[0])
        }

    def _send_row(self) -> None:
        if row := self._row:
            step, self._row = int(row.pop("step", self.trainer.fit_loop.batch_idx)), {}
            for logger in self.loggers:
                logger.log_metrics(row, step)


def logged(curves: Sequence[CurveRow], name: str) -> list[float]:
    return [row[name] for row in curves if name in row]
