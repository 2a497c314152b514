"""A grid of learning rates and L2 penalties trained as one model, then a refit with the best pair."""

import copy
import logging
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from ebmlab.accel import deferred_checks
from ebmlab.accel.prefetch import Ahead, Plan
from ebmlab.diversity import SpreadRegulariser, capture_features, regularise, require_bounded
from ebmlab.errors import DivergenceError, InputError
from ebmlab.fenchel_young import Argmax, StructuredEnergy
from ebmlab.fenchel_young.calculus import Input
from ebmlab.fenchel_young.models import STACKABLE
from ebmlab.fenchel_young.waiting import unattended
from ebmlab.randomness import batch_indices, seeded, stream


def holdout(size: int, fraction: float, seed: int, groups: ArrayLike | None = None) -> tuple[Tensor, Tensor]:
    """Rows to fit on and rows to validate on. Rows of one group, such as an episode, stay together."""
    labels = np.arange(size) if groups is None else np.asarray(groups)
    if labels.shape != (size,):
        raise InputError(f"groups must have one entry for each of the {size} rows, not shape {labels.shape}")
    names, members = np.unique(labels, return_inverse=True)
    if len(names) < 2:
        unit = "sample" if groups is None else "group"
        raise InputError(f"choosing among settings needs 2 {unit}s or more, not {len(names)} {unit}")
    count = min(max(round(fraction * len(names)), 1), len(names) - 1)
    held = torch.randperm(len(names), generator=stream(seed, "validation"))[members] < count
    return (~held).nonzero()[:, 0], held.nonzero()[:, 0]


BETAS = (0.9, 0.999)
EPSILON = 1e-8


def run(model: nn.Module, x: Tensor, with_features: bool, weights: dict[str, Tensor] | None = None) -> Input:
    """v and, if asked for, the features that the diversity regulariser reads."""

    def call() -> Input:
        return model(x) if weights is None else torch.func.functional_call(model, weights, (x,))

    if not with_features:
        return call(), ()
    with capture_features(model, getattr(model, "feature_layer", None)) as captured:
        return call(), captured[-1]


class Stack(nn.Module):
    """`size` copies of a model's parameters, on a new leading axis."""

    def __init__(self, model: nn.Module, size: int) -> None:
        super().__init__()
        named = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self.names = list(named)
        self.copies = nn.ParameterList(
            value.detach().expand(size, *value.shape).clone() for value in named.values()
        )

    def forward(self, model: nn.Module, x: Tensor, with_features: bool = False) -> Input:
        """`run` for every copy, on the same x."""
        weights = dict(zip(self.names, self.copies, strict=True))
        if type(model) in STACKABLE and all(value.requires_grad for value in model.parameters()):
            return run(model, x, with_features, weights)
        return torch.vmap(lambda own: run(model, x, with_features, own), randomness="same")(weights)


class StackAdam(torch.optim.Optimizer):
    """Adam on loss + (l2 / 2) ‖weights‖², where the rate and l2 may differ along a leading axis.

    `settings(group, step)` gives both for a parameter group, as tensors of shape `()` or `(copies,)`.
    The penalty applies to groups whose `penalised` is true.
    """

    def __init__(
        self,
        groups: Iterable[dict[str, Any]],
        settings: Callable[[dict[str, Any], int], tuple[Tensor, Tensor]],
    ) -> None:
        super().__init__(groups, {})
        self._settings = settings

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            settings = None
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state.update(step=0, mean=torch.zeros_like(parameter), square=torch.zeros_like(parameter))
                settings = settings or self._settings(group, state["step"])
                self._update(parameter, parameter.grad, state, *settings, group["penalised"])
        return loss

    @staticmethod
    def _update(
        parameter: Tensor, gradient: Tensor, state: dict[str, Any], rate: Tensor, l2: Tensor, penalised: bool
    ) -> None:
        shape = rate.shape + (1,) * (parameter.dim() - rate.dim())
        state["step"] += 1
        first, second = (1 - beta ** state["step"] for beta in BETAS)
        # The gradient's memory is reused throughout: a large grid is bound by memory traffic.
        if penalised:
            gradient.addcmul_(parameter, l2.view(shape))
        state["mean"].lerp_(gradient, 1 - BETAS[0])
        state["square"].lerp_(gradient.square_(), 1 - BETAS[1])
        scratch = torch.sqrt(state["square"], out=gradient).add_(EPSILON * second**0.5)
        torch.div(state["mean"], scratch, out=scratch)
        parameter.addcmul_(scratch, rate.view(shape), value=-(second**0.5) / first)
        parameter.grad = None


EVALUATION_ROWS = 256
MAX_STACKED_PARAMETERS = 250_000_000


class Rows(Protocol):
    """A tensor, or anything else that gives a dense batch for a tensor of row numbers."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class Grid:
    """The settings to try, each for `steps` steps of Adam. With `decay` the rate falls linearly to zero.

    `select_by` is the validation error: the share of wrong labels, or the mean squared error of p.
    """

    learning_rates: Sequence[float] = (1e-3, 1e-2, 1e-1)
    l2_penalties: Sequence[float] = (1e-3, 1e-2, 1e-1)
    steps: int = 300
    batch_size: int = 64
    decay: bool = True
    validation_fraction: float = 0.25
    select_by: Literal["accuracy", "squared_error"] = "accuracy"

    def __post_init__(self) -> None:
        for name in ("learning_rates", "l2_penalties"):
            try:
                values = tuple(float(value) for value in getattr(self, name))
            except (TypeError, ValueError):
                values = ()
            if not values or not all(0 <= value < math.inf for value in values):
                raise InputError(f"{name} must list finite numbers, none negative, not {getattr(self, name)}")
            object.__setattr__(self, name, values)
        if 0 in self.learning_rates:
            raise InputError("learning_rates must be positive")
        if self.steps < 1 or self.batch_size < 1:
            raise InputError(f"steps and batch_size must be at least 1, not {self.steps}, {self.batch_size}")
        if not 0 < self.validation_fraction < 1:
            raise InputError(f"validation_fraction must be in (0, 1), not {self.validation_fraction}")
        if self.select_by not in ("accuracy", "squared_error"):
            raise InputError(f"select_by must be accuracy or squared_error, not {self.select_by!r}")

    @property
    def settings(self) -> list[tuple[float, float]]:
        """Every (learning rate, L2 penalty)."""
        return list(product(self.learning_rates, self.l2_penalties))


class GridSearch(nn.Module):
    """Trains `model` in place. Call `fit`, or step `optimiser()` on `loss(k)` for k in `range(steps)`.

    The first half of the steps trains a copy of the model for each setting, on the rows that are
    not held out. The second trains the model itself on every row, with the best setting. A grid
    of one setting has only that half. `state_dict()`, the optimiser's state and k resume a run exactly.
    Given `validation`, a separate (x, y), no row is held out and the choice is made on that.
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
        self.model, self.criterion, self.x, self.y, self.grid, self.seed = model, loss, x, y, grid, seed
        self.beta, self.regulariser = beta, regulariser or SpreadRegulariser()
        size = len(grid.learning_rates) * len(grid.l2_penalties)
        self._ahead = Ahead()
        self._sent: dict[Hashable, Tensor] = {}
        self._chosen: tuple[float, float] | None = None
        self.register_load_state_dict_post_hook(_forget_choice)
        self._check(size)
        if validation and (groups is not None or not 0 < len(validation[0]) == len(validation[1])):
            raise InputError("validation must be an x and a y with equally many rows, and excludes groups")
        self.search_steps = grid.steps if size > 1 else 0
        self.steps = self.search_steps + grid.steps
        self.candidates = Stack(model, size if size > 1 else 0)
        self.validation = validation or (x, y)
        if validation:
            self.fit_rows, self.validation_rows = torch.arange(len(y)), torch.arange(len(validation[1]))
        elif size > 1:
            self.fit_rows, self.validation_rows = holdout(len(y), grid.validation_fraction, seed, groups)
        else:
            self._initial, self._groups = copy.deepcopy(model.state_dict()), groups
        device = next(model.parameters()).device
        self.validation_errors = nn.Buffer(torch.full((size,), math.nan, device=device))
        self.validation_residuals = nn.Buffer(torch.full((size,), math.nan, device=device))
        # Wild settings are expected not to converge; `validation_residuals` records it instead.
        self._quiet_argmax = copy.deepcopy(model.argmax)
        self._quiet_argmax.log_level = logging.DEBUG

    def fit(self) -> StructuredEnergy:
        optimiser = self.optimiser()
        with torch.enable_grad():
            for step in range(self.steps):
                optimiser.zero_grad()
                self.loss(step)[0].backward()
                optimiser.step()
        return self.model

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        """The x and y that a step trains on."""
        device = next(self.model.parameters()).device
        plan = self._ahead.take(step, max(self.steps, step + 1), device, lambda s: list(map(self._plan, s)))
        return self._batch(plan["rows"])

    def loss(
        self, step: int, diagnose: bool = False, batch: Sequence[Tensor] | None = None
    ) -> tuple[Tensor, dict[str, float]]:
        """The scalar to minimise at a step and, during the refit, `regularise`'s diagnosis if asked."""
        x, y = batch or self.batch(step)
        # Where a training loop puts off its checks, so do the solvers. `_check` has seen the targets.
        with seeded(self.seed, "forward", step), unattended(deferred_checks.current.get() is not None):
            if step < self.search_steps:
                return self._search_loss(x, y), {}
            if step == self.search_steps > 0 and self.validation_errors.isnan().any():
                self.validate()
            return self._refit_loss(x, y, step - self.search_steps, diagnose)

    def optimiser(self) -> torch.optim.Optimizer:
        """One Adam for both halves. Parameters whose name ends in `bias` have no penalty."""
        trained = [(name, value) for name, value in self.model.named_parameters() if value.requires_grad]
        stages = {False: trained, True: list(zip(self.candidates.names, self.candidates.copies, strict=True))}
        groups = [
            {"params": chosen, "stacked": stacked, "penalised": penalised}
            for stacked, penalised in product((True, False), repeat=2)
            if (chosen := [value for name, value in stages[stacked] if name.endswith("bias") != penalised])
        ]
        return StackAdam(groups, self._settings)

    @property
    def best(self) -> tuple[float, float]:
        """The chosen (learning rate, L2 penalty), once the search is over."""
        if self._chosen is None:
            if self.search_steps and self.validation_errors.isnan().any():
                raise InputError("no setting is chosen until the search has run")
            self._chosen = self.grid.settings[
                int(self.validation_errors.argmin()) if self.search_steps else 0
            ]
        return self._chosen

    def held_out_errors(self) -> Tensor:
        """Each setting's validation error, once training is over.

        A grid of one setting has had no search. Unless `validation` was given, it trains once more for this,
        on the rows that a search would use, and leaves the model as it is.
        """
        if self.search_steps:
            return self.validation_errors
        if not hasattr(self, "_initial"):
            return self._errors(self.model)[0][None]
        trained, optimiser = copy.deepcopy(self.model.state_dict()), self.optimiser()
        try:
            split = holdout(len(self.y), self.grid.validation_fraction, self.seed, self._groups)
            self.fit_rows, self.validation_rows = split
            self.model.load_state_dict(self._initial)
            for step in range(self.grid.steps):
                with torch.enable_grad(), seeded(self.seed, "forward", step):
                    self._refit_loss(*self._batch(self._search_rows(step)), step, False)[0].backward()
                optimiser.step()
            return self._errors(self.model)[0][None]
        except (InputError, DivergenceError):  # too few rows, or bad luck: the trained model is still good
            return self.validation_errors
        finally:
            self.model.load_state_dict(trained)

    def _settings(self, group: dict[str, Any], step: int) -> tuple[Tensor, Tensor]:
        like, values = group["params"][0], tuple(self.grid.settings) if group["stacked"] else self.best
        if (key := (values, like.device, like.dtype)) not in self._sent:
            self._sent[key] = like.new_tensor(values)
        rate, l2 = self._sent[key].unbind(-1)
        return rate * (1 - step / self.grid.steps if self.grid.decay else 1), l2

    def _plan(self, step: int) -> Plan:
        if step < self.search_steps:
            return {"rows": self._search_rows(step)}
        return {"rows": batch_indices(len(self.y), self.grid.batch_size, self.seed, step - self.search_steps)}

    def _search_rows(self, step: int) -> Tensor:
        size = self.grid.batch_size
        return self.fit_rows[batch_indices(len(self.fit_rows), size, self.seed, step, "search batches")]

    def _batch(self, rows: Tensor, validating: bool = False) -> tuple[Tensor, Tensor]:
        like, (x, y) = next(self.model.parameters()), self.validation if validating else (self.x, self.y)
        return self._rows_of(x, rows, like), self._rows_of(y, rows, like)

    def _rows_of(self, table: Rows, rows: Tensor, like: Tensor) -> Tensor:
        """A dense table moves to an accelerator once."""
        if rows.is_cpu or not isinstance(table, Tensor):
            return table[rows.cpu()].to(like)
        if (key := (id(table), like.device, like.dtype)) not in self._sent:
            self._sent[key] = table.to(like)
        return self._sent[key][rows]

    def _search_loss(self, x: Tensor, y: Tensor) -> Tensor:
        v, features = self.candidates(self.model, x, bool(self.beta))
        loss = self.criterion(self._quiet_argmax, v, y).mean(-1)
        losses = regularise(loss, features, self.regulariser, self.beta)[0]
        # The sum gives each copy its own gradient. One that blew up must not stop the others.
        return losses.nan_to_num(0, 0, 0).clamp(-1e30, 1e30).sum()

    def _refit_loss(self, x: Tensor, y: Tensor, step: int, diagnose: bool) -> tuple[Tensor, dict[str, float]]:
        v, features = run(self.model, x, bool(self.beta) or diagnose)
        if self.beta:
            require_bounded(features)
        loss = self.criterion(self.model.argmax, v, y).mean()
        parameters = self.model.parameters() if diagnose else None
        total, diagnosis = regularise(loss, features, self.regulariser, self.beta, parameters)
        deferred_checks.require_within(
            total,
            f"the loss is not finite at step {step} of the final fit, with learning rate {self.best[0]} "
            f"and L2 {self.best[1]}. Try lower rates, a smaller beta, or standardised features",
        )
        return total, diagnosis

    def validate(self) -> Tensor:
        """End the search, and return each setting's error on the held-out rows."""
        errors, residuals = self._errors(lambda x: self.candidates(self.model, x)[0])
        self._chosen = None
        self.validation_errors.copy_(errors)
        self.validation_residuals.copy_(residuals)
        if not errors.isfinite().any():
            raise DivergenceError("every setting diverged. Try lower rates or standardised features")
        return errors

    @torch.no_grad()
    def _errors(self, network: Callable[[Tensor], Input]) -> tuple[Tensor, Tensor]:
        """The error and the largest residual on the held-out rows, of the model or of each of its copies."""
        total = worst = self.validation_errors.new_zeros(())
        training = self.model.training
        self.model.eval()
        for rows in self.validation_rows.split(EVALUATION_ROWS):
            x, y = self._batch(rows, validating=True)
            p, residual, *_ = self._quiet_argmax.solve(network(x))
            errors = (p > 0.5) != (y > 0.5) if self.grid.select_by == "accuracy" else (p - y).square()
            total = total + errors.sum((-2, -1)).to(total)
            worst = worst.maximum(residual.amax(-1).to(worst))
        self.model.train(training)
        # NaN predictions would otherwise score as "no label", which is often a good guess.
        errors = total / (len(self.validation_rows) * self.y.shape[-1])
        return errors.where(worst.isfinite(), math.inf), worst

    def _check(self, size: int) -> None:
        x, y, model = self.x, self.y, self.model
        if y.dim() != 2 or len(x) != len(y) or not y.numel():
            raise InputError(f"y must be a matrix with a row for each of x's {len(x)}, not {tuple(y.shape)}")
        if isinstance(x, Tensor) and not x.isfinite().all():
            raise InputError("x has missing or infinite values")
        if not math.isfinite(self.beta):
            raise InputError(f"beta must be finite, not {self.beta}")
        if size > 1 and self.grid.select_by == "accuracy" and ((y != 0) & (y != 1)).any():
            raise InputError("select_by=accuracy needs targets of 0 and 1: use select_by=squared_error")
        if list(model.argmax.parameters()):
            raise InputError("a grid cannot train parameters inside a coupling: return them as part of v")
        if (count := size * sum(value.numel() for value in model.parameters())) > MAX_STACKED_PARAMETERS:
            raise InputError(
                f"{size} copies of this model have {count:,} parameters, and the limit is "
                f"{MAX_STACKED_PARAMETERS:,}. Use a smaller grid, fewer features or a narrower network"
            )
        with torch.enable_grad(), seeded(self.seed, "check"):
            first = self._batch(torch.zeros(2, dtype=torch.long))
            try:
                v, features = run(model, first[0], bool(self.beta))
            except RuntimeError as error:
                raise InputError(f"{type(model).__name__} cannot take rows of x: {error}") from error
            self.criterion(model.argmax, v, first[1])
        if not model.argmax.omega.domain.contains(y.float()):
            raise InputError(f"y must be finite and lie in the model's domain, {model.argmax.omega.domain}")
        if self.beta and not features.requires_grad:
            raise InputError(f"beta has no effect on {type(model).__name__}, which has no learnt features")


def _forget_choice(search: GridSearch, _: object) -> None:
    search._chosen = None
