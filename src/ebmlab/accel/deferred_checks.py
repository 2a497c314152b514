"""Checks for a runaway, which a training loop can put off: reading a value on a GPU waits for the GPU."""

import sys
from collections.abc import Iterable
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from ebmlab.errors import DivergenceError

MAX_UNREAD = 10_000  # each holds a little of the device's memory


class _Check(NamedTuple):
    value: Tensor
    message: str
    limit: float
    step: int | None

    def judge(self, value: float) -> None:
        if not abs(value) <= self.limit:
            raise DivergenceError(self.message.format(value), step=self.step)


class Checks:
    """While it is `current`, checks of values on an accelerator stay there until `read`."""

    def __init__(self, even_on_cpu: bool = False) -> None:
        self.even_on_cpu = even_on_cpu
        self.step: int | None = None  # which a failure will name
        self.unread: list[_Check] = []

    def read(self) -> None:
        """Raise the earliest failure, if any, with one wait for the device."""
        checks, self.unread = self.unread, []
        if checks:
            for check, value in zip(checks, torch.stack([c.value for c in checks]).tolist(), strict=True):
                check.judge(value)


current: ContextVar[Checks | None] = ContextVar("checks", default=None)


def require_within(value: Tensor, message: str, limit: float = sys.float_info.max) -> None:
    """Raise `DivergenceError`, now or at the next read, if one number is past ±`limit` or not finite.

    The number takes the place of any `{}` in `message`.
    """
    checks = current.get()
    if checks is None or (value.is_cpu and not checks.even_on_cpu):
        if checks:
            checks.read()
        _Check(value, message, limit, None).judge(value.item())
        return
    checks.unread.append(_Check(value.detach().reshape(()), message, limit, checks.step))
    if len(checks.unread) >= MAX_UNREAD:
        checks.read()


def require_finite_weights(weights: Iterable[Tensor]) -> None:
    if flags := [tensor.isfinite().all() for tensor in weights]:
        require_within(~torch.stack(flags).all(), "the weights are not finite", 0)
