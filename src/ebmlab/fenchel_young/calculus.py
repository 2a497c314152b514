"""Compute row-wise products and derivatives, where the input v is a tensor or a tuple of tensors."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from ebmlab.errors import InputError

# The input v is a tensor or a tuple of tensors. Each coupling knows which, so a union would only force casts.
Input: TypeAlias = Any
Function = TypeVar("Function", bound=Callable[..., Any])


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Return the dot product along the last axis: `(..., k), (..., k) -> (...)`."""
    return (a * b).sum(-1)


def exp_remainder(x: Tensor) -> Tensor:
    """Return (exp(x) - 1 - x) / x², which is 1/2 at zero. Its value and derivative stay accurate there."""
    # Near zero the subtraction cancels, so sum the series of x^n / (n + 2)! until it is exact in float64.
    is_small = x.abs() < 0.1
    # Each formula gets a harmless stand-in where the other applies, because a NaN would reach the gradient.
    small = x.where(is_small, 0)
    large = x.where(~is_small, 1)
    series = torch.zeros_like(x)
    for n in reversed(range(9)):
        series = series * small + 1 / math.factorial(n + 2)
    return torch.where(is_small, series, (large.expm1() - large) / large.square())


def require_row_values(name: str, value: Tensor, p: Tensor) -> Tensor:
    """Return `value`, after checking that the user's function `name` gave one number for each row of p."""
    if value.shape != p.shape[:-1]:
        raise InputError(
            f"{name} must return one value for each row, with shape {tuple(p.shape[:-1])}, but it returned "
            f"shape {tuple(value.shape)}. Sum over the last axis only"
        )
    return value


def tensors(v: Input) -> tuple[Tensor, ...]:
    """Return the tensors of v as a tuple, even if v is a single tensor."""
    return (v,) if isinstance(v, Tensor) else tuple(v)


def map_tensors(function: Callable[[Tensor], Tensor], v: Input) -> Input:
    """Apply `function` to each tensor of v. A named tuple keeps its type."""
    if isinstance(v, Tensor):
        return function(v)
    mapped = map(function, v)
    return v._make(mapped) if hasattr(v, "_make") else tuple(mapped)


def at_least_float32(tensor: Tensor) -> Tensor:
    """Convert a half-precision tensor to float32, and return anything else unchanged."""
    if getattr(tensor, "dtype", None) in (torch.float16, torch.bfloat16):
        return tensor.float()
    return tensor


def in_full_precision(function: Function) -> Function:
    """Decorate a function so that it runs without autocast, and gets float32 in place of half precision.

    The solvers cannot reach their tolerance in half precision.
    """

    def convert(argument: Any) -> Any:
        if isinstance(argument, (Tensor, tuple, list)):
            return map_tensors(at_least_float32, argument)
        return argument

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        with ExitStack() as contexts:
            for device in ("cpu", "cuda", "mps"):
                if torch.is_autocast_enabled(device):
                    contexts.enter_context(torch.autocast(device, enabled=False))
            converted_options = {name: convert(value) for name, value in options.items()}
            return function(*map(convert, arguments), **converted_options)

    return cast(Function, call)


def value_and_gradient(
    function: Callable[[Input, Tensor], Tensor], v: Input, p: Tensor
) -> tuple[Tensor, Tensor]:
    """Evaluate a row-wise `function(v, p)` and, by autograd, its gradient with respect to p.

    The two results can themselves be differentiated only if the caller has gradients enabled.
    """
    differentiable = torch.is_grad_enabled()
    # Evaluation loops often run in inference mode, whose tensors autograd refuses.
    with torch.inference_mode(False), torch.enable_grad():
        v = map_tensors(_usable_by_autograd, v)
        p = _usable_by_autograd(p)
        if not (differentiable and p.requires_grad):
            p = p.detach().requires_grad_()
        value = function(v, p)
        if not value.requires_grad:
            return value, torch.zeros_like(p)
        (gradient,) = torch.autograd.grad(value.sum(), p, create_graph=differentiable, materialize_grads=True)
    if not differentiable:
        value = value.detach()
    return value, gradient


def _usable_by_autograd(tensor: Tensor) -> Tensor:
    """Copy a tensor that was made in inference mode."""
    return tensor.clone() if tensor.is_inference() else tensor
