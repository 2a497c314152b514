"""Row-wise products and derivatives, for inputs v that are a tensor or a tuple of tensors."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from ebmlab.errors import InputError

# A tensor or a tuple of tensors. Each coupling knows which, so a union would only force casts.
Input: TypeAlias = Any
Function = TypeVar("Function", bound=Callable[..., Any])


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1)


def require_row_values(name: str, value: Tensor, p: Tensor) -> Tensor:
    if value.shape != p.shape[:-1]:
        raise InputError(
            f"{name} must give one value a row: shape {tuple(p.shape[:-1])}, not {tuple(value.shape)}"
        )
    return value


def tensors(v: Input) -> tuple[Tensor, ...]:
    return (v,) if isinstance(v, Tensor) else tuple(v)


def map_tensors(function: Callable[[Tensor], Tensor], v: Input) -> Input:
    if isinstance(v, Tensor):
        return function(v)
    mapped = map(function, v)
    return v._make(mapped) if hasattr(v, "_make") else tuple(mapped)


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if getattr(tensor, "dtype", None) in (torch.float16, torch.bfloat16) else tensor


def in_full_precision(function: Function) -> Function:
    """Runs it without autocast, on float32 in place of half-precision arguments: solvers need the digits."""

    def wide(value: Any) -> Any:
        return map_tensors(widened, value) if isinstance(value, (Tensor, tuple, list)) else value

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            with torch.autocast(device, enabled=False):
                return call(*arguments, **options)
        return function(*map(wide, arguments), **{name: wide(value) for name, value in options.items()})

    return cast(Function, call)


def value_and_gradient(
    function: Callable[[Input, Tensor], Tensor], v: Input, p: Tensor
) -> tuple[Tensor, Tensor]:
    """A row-wise function and its gradient in p. Both have a graph only if gradients are enabled."""
    differentiable = torch.is_grad_enabled()
    # Evaluation loops often run in inference mode, whose tensors autograd refuses.
    with torch.inference_mode(False), torch.enable_grad():
        v, p = map_tensors(_ordinary, v), _ordinary(p)
        if not (differentiable and p.requires_grad):
            p = p.detach().requires_grad_()
        value = function(v, p)
        if not value.requires_grad:
            return value, torch.zeros_like(p)
        (gradient,) = torch.autograd.grad(value.sum(), p, create_graph=differentiable, materialize_grads=True)
    return (value if differentiable else value.detach()), gradient


def _ordinary(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() else tensor
