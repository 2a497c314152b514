"""The LightningModule that the training driver runs."""

from typing import Any

from numpy.typing import NDArray
from pytorch_lightning import LightningModule


class Learner(LightningModule):
    """Its batch is the step's number: `training_step(step)` derives its data and noise from that.

    All that changes during training must be in `state_dict()`, the optimiser or `rows`; a resumed
    run is then bit-identical. There is no scheduler to save: set the learning rate from the step.
    """

    def __init__(self, total_steps: int, log_every: int, clip_norm: float | None = None) -> None:
        super().__init__()
        self.total_steps, self.log_every, self.clip_norm = total_steps, log_every, clip_norm
        self.rows: list[dict[str, Any]] = []
        self.pictures: dict[str, NDArray] = {}  # for the logger, which empties it after each step

    def logs_at(self, step: int) -> bool:
        return step % self.log_every == 0 or step == self.total_steps - 1

    def report(self, step: int, **values: float) -> None:
        """Add values to the curves."""
        if not self.rows or self.rows[-1]["step"] != step:
            self.rows.append({"step": step})
        self.rows[-1].update({name: float(value) for name, value in values.items()})

    def reported(self, name: str) -> list[float]:
        return [row[name] for row in self.rows if name in row]

    def set_learning_rate(self, rate: float) -> None:
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = rate

    def weights_are_finite(self) -> bool:
        """Asked before each checkpoint, so that a good one is never replaced by a bad one."""
        return all(parameter.isfinite().all() for parameter in self.parameters())

    def after_step(self, step: int) -> None:
        """Called after the optimiser's step, before any checkpoint."""
