"""Seed the global generators for a user's loaders, which shuffle and augment with them."""

from typing import Any

from pytorch_lightning import Callback, Trainer

from ebmlab.randomness import seed_globals
from ebmlab.training.callbacks import step_of


def seed_data() -> None:
    """Seed alike in every run. Just before a DataModule's `setup`, this fixes a split that has no seed."""
    seed_globals(0, "data")


class LoaderSeeding(Callback):
    """Seed before each fetch, so that rows whose models draw differently still see the same batches."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.purpose = "epoch"
        self.number = 0

    def setup(self, *_: object, **__: object) -> None:
        seed_globals(self.seed, "setup")  # The module's own `setup` comes next.

    def on_fit_start(self, *_: object) -> None:
        self._seed(self.purpose, self.number)

    def on_train_start(self, *_: object) -> None:
        if self.purpose == "batch":  # It has resumed within an epoch, and making the iterator drew numbers.
            self._seed(self.purpose, self.number)

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        self._seed("batch", step_of(trainer) + 1)

    def on_validation_end(self, trainer: Trainer, *_: object) -> None:
        if not trainer.sanity_checking:
            self._seed("batch", step_of(trainer) + 1)

    def on_train_epoch_end(self, trainer: Trainer, *_: object) -> None:
        self._seed("epoch", trainer.current_epoch + 1)

    def state_dict(self) -> dict[str, Any]:
        return {"purpose": self.purpose, "number": self.number}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.purpose = state_dict["purpose"]
        self.number = state_dict["number"]

    def _seed(self, purpose: str, number: int) -> None:
        self.purpose = purpose
        self.number = number
        seed_globals(self.seed, f"loader {purpose}", number)
