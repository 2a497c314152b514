"""Train as one epoch of numbered steps, whose batches and learning rates are functions of the number."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from pytorch_lightning import LightningDataModule
from torch import Generator
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

Batch = TypeVar("Batch")


class StepLoader:
    """Yield `batch(step)` for each step. Lightning saves its position, and never fetches ahead of it."""

    def __init__(self, steps: int, batch: Callable[[int], object]) -> None:
        self.steps = steps
        self.batch = batch
        self.position = 0

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[object]:
        while self.position < self.steps:
            self.position += 1
            yield self.batch(self.position - 1)

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]


class Data(LightningDataModule, Generic[Batch]):
    """Serve `steps` training batches, of which the k-th is `batch(k)`, and the `validation` batches."""

    def __init__(self, steps: int, batch: Callable[[int], Batch], validation: Sequence[object] = ()) -> None:
        super().__init__()
        self.steps = steps
        self.batch = batch
        self.validation = validation

    def train_dataloader(self) -> StepLoader:
        return StepLoader(self.steps, self.batch)

    def val_dataloader(self) -> DataLoader[object]:
        # It has a generator of its own, or each validation would draw from torch's global one.
        return DataLoader(self.validation, batch_size=None, generator=Generator())  # type: ignore[arg-type]


class RateSchedule(LRScheduler):
    """Set the rate to `rate(initial, step)`. LambdaLR would multiply its factors in another order."""

    def __init__(self, optimizer: Optimizer, rate: Callable[[float, int], float]) -> None:
        self.rate = rate
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        return [self.rate(float(initial), self.last_epoch) for initial in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["step"]
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate
