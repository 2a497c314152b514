"""Train all pairs of a learning rate and an L2 penalty at once, and refit with the best pair."""

import copy
import logging
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal, Protocol

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from ebmlab.accel import deferred_checks
from ebmlab.accel.prefetch import Ahead, Plan
from ebmlab.diversity import SpreadRegulariser, regularise, require_bounded
from ebmlab.errors import DivergenceError, InputError
from ebmlab.fenchel_young import Argmax, StructuredEnergy
from ebmlab.fenchel_young.calculus import Input
from ebmlab.fenchel_young.waiting import unattended
from ebmlab.learners.holdout import holdout
from ebmlab.learners.stacking import StackedAdam, StackedParameters, run_model
from ebmlab.randomness import batch_indices, seeded

VALIDATION_BATCH_SIZE = 256
MAX_STACKED_PARAMETERS = 250_000_000


class Rows(Protocol):
    """Describes a tensor, or any other table that gives a dense batch for a tensor of row numbers."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class Grid:
    """Lists the settings that a `GridSearch` tries, and says how each is trained and compared.

    A setting is one pair of a learning rate and an L2 penalty, and every pair is tried.

    Args:
        learning_rates: Adam's learning rates, which must be positive.
        l2_penalties: The values of l2 in mean loss + (l2 / 2) ‖weights‖². Biases have no penalty.
        steps: The number of Adam steps in the search, and again in the refit.
        batch_size: The number of rows in each step.
        decay: Whether the learning rate falls linearly to zero over those steps.
        validation_fraction: The fraction of the rows that is held out to compare the settings.
        select_by: The validation error that is minimised. `accuracy` uses the fraction of wrong labels at
            p > 0.5, and needs targets of 0 and 1. `squared_error` uses the mean squared error of p.

    Example:
        >>> from ebmlab.learners import Grid
        >>> Grid(learning_rates=(0.01, 0.1), l2_penalties=(0.001,)).settings
        [(0.01, 0.001), (0.1, 0.001)]
    """

    learning_rates: Sequence[float] = (1e-3, 1e-2, 1e-1)
    l2_penalties: Sequence[float] = (1e-3, 1e-2, 1e-1)
    steps: int = 300
    batch_size: int = 64
    decay: bool = True
    validation_fraction: float = 0.25
    select_by: Literal["accuracy", "squared_error"] = "accuracy"

    def __post_init__(self) -> None:
        # The dataclass is frozen, so its fields can be set only through `object`.
        object.__setattr__(self, "learning_rates", _as_floats("learning_rates", self.learning_rates))
        object.__setattr__(self, "l2_penalties", _as_floats("l2_penalties", self.l2_penalties))
        if 0 in self.learning_rates:
            raise InputError("learning_rates must be positive, but one of them is 0")
        if self.steps < 1 or self.batch_size < 1:
            raise InputError(
                f"steps and batch_size must be at least 1, but they are {self.steps} and {self.batch_size}"
            )
        if not 0 < self.validation_fraction < 1:
            raise InputError(f"validation_fraction must be in (0, 1), not {self.validation_fraction}")
        if self.select_by not in ("accuracy", "squared_error"):
            raise InputError(f"select_by must be accuracy or squared_error, not {self.select_by!r}")

    @property
    def settings(self) -> list[tuple[float, float]]:
        """Return every pair of a learning rate and an L2 penalty. The penalty varies fastest."""
        return list(product(self.learning_rates, self.l2_penalties))


def _as_floats(name: str, values: Sequence[float]) -> tuple[float, ...]:
    """Convert one axis of a grid to a tuple, and check that it holds finite numbers of at least 0."""
    message = f"{name} must be a list of finite numbers that are not negative, not {values}"
    try:
        numbers = tuple(float(value) for value in values)
    except (TypeError, ValueError):
        raise InputError(message) from None
    if not numbers or not all(0 <= number < math.inf for number in numbers):
        raise InputError(message)
    return numbers


class GridSearch(nn.Module):
    """Chooses a learning rate and an L2 penalty on held-out rows, and trains a model in place with them.

    Training has two stages of `grid.steps` steps each:

    1. The search trains one copy of the model for each setting, all in the same batched calls, on the rows
       that are not held out. A grid with a single setting skips this stage.
    2. The refit trains the model itself on every row, with the setting whose validation error is lowest.

    Call `fit()`. To run the loop yourself, step `optimiser()` on `loss(k)[0]` for each k in `range(steps)`.
    The `state_dict()`, the optimiser's state and k are then enough to resume exactly.

    Args:
        model: The model to train. Its present weights are the start of every copy, and of the refit.
        loss: A function `loss(argmax, v, y)` that returns one value for each row, such as
            `FenchelYoungLoss()`.
        x: Features, of shape `(N, features)`. In place of a tensor, it may be any object with a length that
            returns a dense batch when it is indexed by a tensor of row numbers.
        y: Targets in the model's domain, of shape `(N, k)`.
        grid: The settings to try.
        seed: The seed of the split, the batches, and any randomness in the model's forward pass.
        groups: The group of each row, such as its episode, of shape `(N,)`. A group is held out whole.
        validation: A separate pair (x, y) on which to compare the settings. No row is then held out.
        beta: The weight of the diversity regulariser. At 0, the regulariser is not used.
        regulariser: A function from hidden features of shape `(B, D)` to a scalar. The search calls it
            once for each copy of the model. The default is `SpreadRegulariser()`.

    Attributes:
        steps: The number of steps in both stages together.
        search_steps: The number of steps in the search, which is 0 for a single setting.
        validation_errors: The error of each of `grid.settings`. It is NaN until the search has ended, and
            infinite for a setting that diverged.
        validation_residuals: The solver's largest residual on the held-out rows, for each setting.

    Example:
        >>> import torch
        >>> from ebmlab import fenchel_young as fy
        >>> from ebmlab.learners import Grid, GridSearch
        >>> x = torch.randn(200, 6)
        >>> y = (x[:, :2] > 0).float()
        >>> grid = Grid(learning_rates=(0.1,), l2_penalties=(0.001, 100), steps=30, select_by="squared_error")
        >>> search = GridSearch(fy.LinearEnergy(6, 2), fy.FenchelYoungLoss(), x, y, grid)
        >>> search.fit().predict(x).shape
        torch.Size([200, 2])
        >>> search.best
        (0.1, 0.001)
    """

    validation_errors: Tensor
    validation_residuals: Tensor

    def __init__(
        self,
        model: StructuredEnergy,
        loss: Callable[[Argmax, Input, Tensor], Tensor],
        x: Rows,
        y: Tensor,
        grid: Grid,
        *,
        seed: int = 0,
        groups: ArrayLike | None = None,
        validation: tuple[Rows, Tensor] | None = None,
        beta: float = 0.0,
        regulariser: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.criterion = loss
        self.x = x
        self.y = y
        self.grid = grid
        self.seed = seed
        self.beta = beta
        self.regulariser = regulariser or SpreadRegulariser()
        self._groups = groups
        self._prefetcher = Ahead()
        self._on_device: dict[Hashable, Tensor] = {}  # These tensors are copied to the device only once.
        self._best: tuple[float, float] | None = None
        self.register_load_state_dict_post_hook(_forget_best)

        size = len(grid.learning_rates) * len(grid.l2_penalties)
        self._check_arguments(size)
        self._check_one_step()
        if validation and groups is not None:
            raise InputError("pass either groups or validation: with validation, no row is held out")
        if validation and not 0 < len(validation[0]) == len(validation[1]):
            raise InputError("validation must be a pair (x, y) with the same, nonzero number of rows")

        self.search_steps = grid.steps if size > 1 else 0
        self.steps = self.search_steps + grid.steps
        self.candidates = StackedParameters(model, size if size > 1 else 0)
        self.validation = validation or (x, y)
        self._initial_weights: dict[str, Tensor] | None = None
        if validation:
            self.fit_rows = torch.arange(len(y))
            self.validation_rows = torch.arange(len(validation[1]))
        elif size > 1:
            self.fit_rows, self.validation_rows = holdout(len(y), grid.validation_fraction, seed, groups)
        else:
            # A single setting needs no split, unless `held_out_errors` is called and trains it again.
            self._initial_weights = copy.deepcopy(model.state_dict())

        device = next(model.parameters()).device
        self.validation_errors = nn.Buffer(torch.full((size,), math.nan, device=device))
        self.validation_residuals = nn.Buffer(torch.full((size,), math.nan, device=device))
        # The solver is expected to fail on extreme settings. `validation_residuals` records that, so the
        # search uses a copy of the argmax that does not warn.
        self._quiet_argmax = copy.deepcopy(model.argmax)
        self._quiet_argmax.log_level = logging.DEBUG

    def fit(self) -> StructuredEnergy:
        """Run the search and the refit.

        Returns:
            The model that was passed in, now trained.

        Raises:
            DivergenceError: If every setting diverges, or the refit does.
        """
        optimiser = self.optimiser()
        with torch.enable_grad():
            for step in range(self.steps):
                optimiser.zero_grad()
                loss, _ = self.loss(step)
                loss.backward()
                optimiser.step()
        return self.model

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        """Return the x and y that a step trains on, on the model's device."""
        device = next(self.model.parameters()).device
        plan = self._prefetcher.take(step, max(self.steps, step + 1), device, self._draw_rows)
        return self._training_batch(plan["rows"])

    def loss(
        self, step: int, diagnose: bool = False, batch: Sequence[Tensor] | None = None
    ) -> tuple[Tensor, dict[str, float]]:
        """Compute the loss of one step, for a training loop of your own.

        The first step of the refit also scores the settings, unless `validate` has been called already.

        Args:
            step: The number of the step, from 0 to `steps - 1`.
            diagnose: Whether to measure `diversity` and `gradient_ratio`, as `regularise` does.
            batch: The result of `batch(step)`, if you have fetched it already.

        Returns:
            The scalar to minimise, and a dict of those measurements. During the search, the scalar is the
            sum over all copies, and the dict is always empty. The L2 penalty is left to the optimiser.
        """
        x, y = batch or self.batch(step)
        # If the training loop defers its checks to avoid waiting for a GPU, the solvers skip theirs too.
        # That is safe, because the constructor has checked the targets.
        checks_are_deferred = deferred_checks.current.get() is not None
        with seeded(self.seed, "forward", step), unattended(checks_are_deferred):
            if step < self.search_steps:
                return self._search_loss(x, y), {}
            if step == self.search_steps and self._awaits_validation():
                self.validate()
            return self._refit_loss(x, y, step - self.search_steps, diagnose)

    def optimiser(self) -> torch.optim.Optimizer:
        """Build the Adam optimiser that serves both stages, with their learning rates and L2 penalties.

        Parameters whose name ends in `bias` have no penalty.

        Returns:
            A new optimiser. Its `step()` consumes the gradients, and leaves them set to None.
        """
        trainable = {name: value for name, value in self.model.named_parameters() if value.requires_grad}
        groups = []
        for stacked, parameters in ((True, self.candidates.by_name()), (False, trainable)):
            weights = [value for name, value in parameters.items() if not name.endswith("bias")]
            biases = [value for name, value in parameters.items() if name.endswith("bias")]
            if weights:
                groups.append({"params": weights, "stacked": stacked, "penalised": True})
            if biases:
                groups.append({"params": biases, "stacked": stacked, "penalised": False})
        return StackedAdam(groups, self._rate_and_l2)

    def validate(self) -> Tensor:
        """End the search, and return the error of each of `grid.settings` on the held-out rows."""

        def run_copies(x: Tensor) -> Input:
            v, _ = self.candidates(self.model, x)
            return v

        errors, residuals = self._evaluate(run_copies)
        self._best = None
        self.validation_errors.copy_(errors)
        self.validation_residuals.copy_(residuals)
        if not errors.isfinite().any():
            raise DivergenceError(
                "every setting of the grid diverged. Try lower rates or standardised features"
            )
        return errors

    @property
    def best(self) -> tuple[float, float]:
        """Return the chosen learning rate and L2 penalty, once the search is over."""
        if self._best is None:
            if self._awaits_validation():
                raise InputError("no setting is chosen until the search has run. Call fit() first")
            index = int(self.validation_errors.argmin()) if self.search_steps else 0
            self._best = self.grid.settings[index]
        return self._best

    def held_out_errors(self) -> Tensor:
        """Return the validation error of each of `grid.settings`, once training is over.

        A grid with a single setting has had no search. Unless `validation` was given, this method therefore
        trains once more, on the rows that a search would use, and then restores the model's weights. The
        error is NaN if there are too few rows for that, or if it diverges.
        """
        if self.search_steps:
            return self.validation_errors
        if self._initial_weights is None:
            return self._error_of_model()

        trained_weights = copy.deepcopy(self.model.state_dict())
        optimiser = self.optimiser()
        try:
            self.fit_rows, self.validation_rows = holdout(
                len(self.y), self.grid.validation_fraction, self.seed, self._groups
            )
            self.model.load_state_dict(self._initial_weights)
            for step in range(self.grid.steps):
                with torch.enable_grad(), seeded(self.seed, "forward", step):
                    x, y = self._training_batch(self._search_rows(step))
                    loss, _ = self._refit_loss(x, y, step, diagnose=False)
                    loss.backward()
                optimiser.step()
            return self._error_of_model()
        except (InputError, DivergenceError):
            # Only this extra training failed. The model that was trained on all rows is still good.
            return self.validation_errors
        finally:
            self.model.load_state_dict(trained_weights)

    def _awaits_validation(self) -> bool:
        """Return whether there is a search whose settings have not been scored yet."""
        return self.search_steps > 0 and bool(self.validation_errors.isnan().any())

    def _rate_and_l2(self, group: dict[str, Any], step: int) -> tuple[Tensor, Tensor]:
        """Return the learning rate and the L2 penalty of an optimiser's group, at a step of its stage."""
        like = group["params"][0]
        settings = tuple(self.grid.settings) if group["stacked"] else self.best
        key = (settings, like.device, like.dtype)
        if key not in self._on_device:
            self._on_device[key] = like.new_tensor(settings)
        rate, l2 = self._on_device[key].unbind(-1)
        if self.grid.decay:
            rate = rate * (1 - step / self.grid.steps)
        return rate, l2

    def _draw_rows(self, steps: range) -> list[Plan]:
        """Draw the indices of the rows that each of these steps trains on."""
        plans: list[Plan] = []
        for step in steps:
            if step < self.search_steps:
                rows = self._search_rows(step)
            else:
                rows = batch_indices(len(self.y), self.grid.batch_size, self.seed, step - self.search_steps)
            plans.append({"rows": rows})
        return plans

    def _search_rows(self, step: int) -> Tensor:
        """Draw the indices of one step of the search, from the rows that are not held out."""
        positions = batch_indices(len(self.fit_rows), self.grid.batch_size, self.seed, step, "search batches")
        return self.fit_rows[positions]

    def _training_batch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return self._take_rows(self.x, rows), self._take_rows(self.y, rows)

    def _take_rows(self, table: Rows, rows: Tensor) -> Tensor:
        """Return some rows of a table, with the model's dtype and device."""
        like = next(self.model.parameters())
        if rows.is_cpu or not isinstance(table, Tensor):
            return table[rows.cpu()].to(like)
        # The indices are on an accelerator, so move the whole table there once and index it in place.
        key = (id(table), like.device, like.dtype)
        if key not in self._on_device:
            self._on_device[key] = table.to(like)
        return self._on_device[key][rows]

    def _search_loss(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the sum of the losses of all copies, which gives each copy its own gradient."""
        v, features = self.candidates(self.model, x, with_features=bool(self.beta))
        losses = self.criterion(self._quiet_argmax, v, y).mean(-1)
        losses, _ = regularise(losses, features, self.regulariser, self.beta)
        # A copy that has diverged must not make the sum infinite, which would stop the others.
        return losses.nan_to_num(nan=0, posinf=0, neginf=0).clamp(-1e30, 1e30).sum()

    def _refit_loss(self, x: Tensor, y: Tensor, step: int, diagnose: bool) -> tuple[Tensor, dict[str, float]]:
        """Return the loss of the model itself, and the regulariser's measurements if they are asked for."""
        v, features = run_model(self.model, x, with_features=bool(self.beta) or diagnose)
        if self.beta:
            require_bounded(features)
        loss = self.criterion(self.model.argmax, v, y).mean()
        parameters = self.model.parameters() if diagnose else None
        total, diagnosis = regularise(loss, features, self.regulariser, self.beta, parameters)
        rate, l2 = self.best
        deferred_checks.require_within(
            total,
            f"the loss is not finite at step {step} of the final fit, with learning rate {rate} "
            f"and L2 {l2}. Try lower rates, a smaller beta, or standardised features",
        )
        return total, diagnosis

    def _error_of_model(self) -> Tensor:
        """Return the validation error of the model itself, with shape `(1,)`."""
        error, _ = self._evaluate(self.model)
        return error[None]

    @torch.no_grad()
    def _evaluate(self, network: Callable[[Tensor], Input]) -> tuple[Tensor, Tensor]:
        """Return the error and the solver's largest residual on the held-out rows.

        `network` is the model, which gives two scalars, or all its copies, which give two vectors.
        """
        total_error = self.validation_errors.new_zeros(())
        largest_residual = self.validation_errors.new_zeros(())
        was_training = self.model.training
        self.model.eval()
        for rows in self.validation_rows.split(VALIDATION_BATCH_SIZE):
            x, y = (self._take_rows(table, rows) for table in self.validation)
            solution = self._quiet_argmax.solve(network(x))
            if self.grid.select_by == "accuracy":
                errors = (solution.p > 0.5) != (y > 0.5)
            else:
                errors = (solution.p - y).square()
            total_error = total_error + errors.sum((-2, -1)).to(total_error)
            largest_residual = largest_residual.maximum(solution.residual.amax(-1).to(largest_residual))
        self.model.train(was_training)
        mean_error = total_error / (len(self.validation_rows) * self.y.shape[-1])
        # A NaN prediction would otherwise be scored as "no label", which is often a good guess.
        return mean_error.where(largest_residual.isfinite(), math.inf), largest_residual

    def _check_arguments(self, size: int) -> None:
        """Raise `InputError` if the data or the model cannot be used with a grid of `size` settings."""
        x, y = self.x, self.y
        if y.dim() != 2 or len(x) != len(y) or not y.numel():
            raise InputError(
                f"y must be a matrix with a row for each of the {len(x)} rows of x, "
                f"but it has shape {tuple(y.shape)}"
            )
        if isinstance(x, Tensor) and not x.isfinite().all():
            raise InputError("x has missing or infinite values. Impute or drop them first")
        if not math.isfinite(self.beta):
            raise InputError(f"beta must be finite, not {self.beta}")
        if size > 1 and self.grid.select_by == "accuracy" and ((y != 0) & (y != 1)).any():
            raise InputError("select_by=accuracy needs targets of 0 and 1: use select_by=squared_error")
        if list(self.model.argmax.parameters()):
            raise InputError("a grid cannot train parameters inside a coupling: return them as part of v")
        count = size * sum(value.numel() for value in self.model.parameters())
        if count > MAX_STACKED_PARAMETERS:
            raise InputError(
                f"{size} copies of this model have {count:,} parameters, and the limit is "
                f"{MAX_STACKED_PARAMETERS:,}. Use a smaller grid, fewer features or a narrower network"
            )

    def _check_one_step(self) -> None:
        """Compute the loss of a tiny batch, so that parts that do not fit together fail before training."""
        name = type(self.model).__name__
        with torch.enable_grad(), seeded(self.seed, "check"):
            x, y = self._training_batch(torch.zeros(2, dtype=torch.long))
            try:
                v, features = run_model(self.model, x, with_features=bool(self.beta))
            except RuntimeError as error:
                raise InputError(f"{name} cannot take rows of x: {error}") from error
            self.criterion(self.model.argmax, v, y)
        domain = self.model.argmax.omega.domain
        if not domain.contains(self.y.float()):
            raise InputError(f"y must be finite and lie in the model's domain, {domain}")
        if self.beta and not features.requires_grad:
            raise InputError(f"beta has no effect on {name}, which has no learnt features")
        if self.beta and features.dim() != 2:
            # `regularise` would take the extra axes for the models of a grid.
            raise InputError(
                f"the regulariser needs features of shape (B, D), but those of {name} have "
                f"{features.dim()} axes. Set its feature_layer to a layer whose input has one row per example"
            )


def _forget_best(search: GridSearch, _: object) -> None:
    """Drop the cached choice after `load_state_dict`, which may have changed the validation errors."""
    search._best = None
