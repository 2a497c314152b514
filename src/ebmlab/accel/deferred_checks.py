"""Let a training loop postpone its checks for divergence.

Reading a value from a GPU makes the CPU wait until the GPU has caught up. So a training loop may put a
`Checks` object in the context variable `current`. Checks are then queued on the device, and are all read at
a step that has to wait anyway. Without such an object, each check runs at once.
"""

import sys
from collections.abc import Iterable
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from ebmlab.errors import DivergenceError

MAX_UNREAD = 10_000  # each queued check holds a little of the device's memory


class _Check(NamedTuple):
    """Hold a scalar whose absolute value must not exceed `limit`, and the step that computed it."""

    value: Tensor
    message: str
    limit: float
    step: int | None

    def raise_if_failed(self, number: float) -> None:
        """Raise `DivergenceError` if `number`, which was read from `value`, is past the limit or NaN."""
        if not abs(number) <= self.limit:
            raise DivergenceError(self.message.format(number), step=self.step)


class Checks:
    """Queue checks, whose values stay on the accelerator until `read` is called.

    Args:
        even_on_cpu: Whether to queue values on the CPU too. By default they are checked at once.

    Attributes:
        step: The current training step, which the loop sets so that a failure can name it.
        unread: The queued checks, oldest first.
    """

    def __init__(self, even_on_cpu: bool = False) -> None:
        self.even_on_cpu = even_on_cpu
        self.step: int | None = None
        self.unread: list[_Check] = []

    def read(self) -> None:
        """Empty the queue with one transfer from the device, and raise the earliest failure, if any."""
        checks = self.unread
        self.unread = []
        if not checks:
            return
        numbers = torch.stack([check.value for check in checks]).tolist()
        for check, number in zip(checks, numbers, strict=True):
            check.raise_if_failed(number)


current: ContextVar[Checks | None] = ContextVar("checks", default=None)


def require_within(value: Tensor, message: str, limit: float = sys.float_info.max) -> None:
    """Raise `DivergenceError`, now or when the queue is next read, if a value is too large or not finite.

    Args:
        value: A tensor with one element.
        message: The error's message. The value takes the place of any `{}` in it.
        limit: The largest absolute value that passes. By default any finite value passes.
    """
    checks = current.get()
    if checks is None or (value.is_cpu and not checks.even_on_cpu):
        if checks is not None:
            checks.read()  # an earlier failure must be reported first
        _Check(value, message, limit, step=None).raise_if_failed(value.item())
        return
    checks.unread.append(_Check(value.detach().reshape(()), message, limit, checks.step))
    if len(checks.unread) >= MAX_UNREAD:
        checks.read()


def require_finite_weights(weights: Iterable[Tensor]) -> None:
    """Raise `DivergenceError`, now or when the queue is next read, if any weight is infinite or NaN."""
    finite = [tensor.isfinite().all() for tensor in weights]
    if finite:
        any_not_finite = ~torch.stack(finite).all()
        require_within(any_not_finite, "the weights are not finite", limit=0)
