"""The training loop of a small ensemble on a table, which an estimator and its experiment share."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral

import torch
from torch import Tensor, nn

from ebmlab.diversity import SpreadRegulariser, regularise, require_bounded
from ebmlab.errors import DivergenceError, InputError, require_non_negative, require_positive
from ebmlab.randomness import batch_indices, seeded

ADAM_BETAS = (0.9, 0.95)
WARM_UP_SHARE = 0.05
VALIDATIONS = 15
MAX_VALIDATION_ROWS = 2000


class Ensemble(nn.Module, ABC):
    """The base class of the models that `EnsembleTraining` fits. Its members train side by side."""

    @abstractmethod
    def losses(self, *batch: Tensor) -> tuple[Tensor, Tensor]:
        """Return each member's loss, shaped `(members,)`, and its features, shaped `(members, B, D)`.

        Any noise comes from PyTorch's global generator, which the loop seeds at each step.
        """

    @abstractmethod
    def calibrate(self, *held_out: Tensor) -> float:
        """Tune on held-out rows any buffer that `losses` does not use, and return the loss there."""


@dataclass(frozen=True)
class TrainingSettings:
    """Holds the settings of AdamW, whose rate rises for 5% of the steps and then falls linearly to zero."""

    steps: int
    batch_size: int
    learning_rate: float
    weight_decay: float

    def __post_init__(self) -> None:
        require_counts(steps=self.steps, batch_size=self.batch_size)
        require_positive(learning_rate=self.learning_rate)
        require_non_negative(weight_decay=self.weight_decay)

    def rate_at(self, initial: float, step: int) -> float:
        """Return the learning rate of a step, given its peak."""
        rising = (step + 1) / (WARM_UP_SHARE * self.steps)
        falling = (1 - step / self.steps) / (1 - WARM_UP_SHARE)
        return initial * min(rising, falling, 1)

    def validation_steps(self) -> set[int]:
        """Return the step counts after which to validate. They are evenly spaced, and include the last."""
        return {math.ceil(self.steps * number / VALIDATIONS) for number in range(1, VALIDATIONS + 1)}


class EnsembleTraining(nn.Module):
    """Trains an ensemble, and keeps the weights that did best on held-out rows.

    `fit` runs the whole loop. A LightningModule calls its parts instead, with the same result, and saves this
    module in its checkpoints.

    Args:
        model: The ensemble, which is trained in place.
        train: The tensors that `model.losses` takes, with a row for each training example.
        validation: The same for the held-out examples, in a random order. Only the first 2,000 are used.
        settings: The settings of the optimiser.
        seed: The seed of the batches and of the model's noise.
        beta: The weight of the diversity regulariser.
        regulariser: A function from features to a scalar. By default it is that of Laakom et al.

    Attributes:
        best: A copy of the model at its best validation so far.
        best_loss: Its loss on the held-out rows.
        best_step: The number of steps that it was trained for.
    """

    def __init__(
        self,
        model: Ensemble,
        train: Sequence[Tensor],
        validation: Sequence[Tensor],
        settings: TrainingSettings,
        seed: int = 0,
        beta: float = 0.0,
        regulariser: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.train_rows = list(train)
        self.validation_rows = [tensor[:MAX_VALIDATION_ROWS] for tensor in validation]
        self.settings = settings
        self.seed = seed
        self.beta = beta
        self.regulariser = SpreadRegulariser() if regulariser is None else regulariser
        self.best = copy.deepcopy(model).requires_grad_(False)
        self.best_loss: Tensor = nn.Buffer(torch.tensor(math.inf))
        self.best_step: Tensor = nn.Buffer(torch.tensor(0))

    def fit(self) -> Ensemble:
        """Take all steps, and return the best model in evaluation mode."""
        optimiser = self.optimiser()
        validation_steps = self.settings.validation_steps()
        for step in range(self.settings.steps):
            optimiser.param_groups[0]["lr"] = self.settings.rate_at(self.settings.learning_rate, step)
            # A run seeds each step with this purpose too.
            with seeded(self.seed, "train layers", step), torch.enable_grad():
                loss, _ = self.loss(self.batch(step))
                if not loss.isfinite():
                    raise DivergenceError(f"the loss is {loss.item()} at step {step}", step=step)
                optimiser.zero_grad()
                loss.backward()
            optimiser.step()
            if step + 1 in validation_steps:
                self.validate(step + 1)
        return self.best.eval()

    def optimiser(self) -> torch.optim.Optimizer:
        """Build the optimiser, at the peak learning rate."""
        return torch.optim.AdamW(
            self.model.parameters(),
            lr=self.settings.learning_rate,
            betas=ADAM_BETAS,
            weight_decay=self.settings.weight_decay,
            fused=True,
        )

    def batch(self, step: int) -> list[Tensor]:
        """Return the rows of a step, on the model's device."""
        device = self.best_loss.device
        self.train_rows = [tensor.to(device) for tensor in self.train_rows]
        size = len(self.train_rows[0])
        rows = batch_indices(size, self.settings.batch_size, self.seed, step, device=device)
        return [tensor[rows] for tensor in self.train_rows]

    def loss(self, batch: Sequence[Tensor], diagnose: bool = False) -> tuple[Tensor, dict[str, float]]:
        """Return the members' mean regularised loss, and with `diagnose` also the values to log."""
        losses, features = self.model.losses(*batch)
        if self.beta:
            require_bounded(features)
        diagnosed = self.model.parameters() if diagnose else None
        totals, diagnosis = regularise(losses, features, self.regulariser, self.beta, diagnosed)
        if diagnose:
            diagnosis = {"loss": losses.mean().item(), **diagnosis}
        return totals.mean(), diagnosis

    @torch.no_grad()
    def validate(self, steps_done: int) -> float:
        """Return the calibrated model's loss on the held-out rows, and keep the model if it is the best."""
        loss = self.model.eval().calibrate(*(rows.to(self.best_loss.device) for rows in self.validation_rows))
        self.model.train()
        if not math.isfinite(loss):
            raise DivergenceError(f"the loss on the held-out rows is {loss}")
        if loss < self.best_loss:
            self.best.load_state_dict(self.model.state_dict())
            self.best_loss.fill_(loss)
            self.best_step.fill_(steps_done)
        return loss


def require_counts(**settings: int) -> None:
    """Raise an `InputError` that names the first setting that is not a positive integer."""
    for name, value in settings.items():
        if not isinstance(value, Integral) or value < 1:
            raise InputError(f"{name} must be a positive integer, not {value!r}")
