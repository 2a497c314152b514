"""Deciding on a tensor's values without waiting for the accelerator that holds them."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_unattended = ContextVar("unattended", default=False)


@contextmanager
def unattended(enabled: bool = True) -> Iterator[None]:
    """Within it no value is read from an accelerator, and the results are the same.

    So the caller must have checked the targets, and unconverged calls are counted but not logged.
    """
    token = _unattended.set(enabled)
    try:
        yield
    finally:
        _unattended.reset(token)


def out_of_sight(tensor: Tensor) -> bool:
    return not tensor.is_cpu and _unattended.get()


def possibly(flags: Tensor) -> bool:
    """Whether any flag may be set. What follows must be right if none is."""
    return out_of_sight(flags) or bool(flags.any())


class Finish:
    """Tells a loop that no row is active any more, which on an accelerator it may hear late or never.

    Further iterations must leave such rows as they are, so that the result does not depend on when.
    """

    def __init__(self) -> None:
        self._sent: deque[tuple[torch.cuda.Event, Tensor]] = deque()

    def __call__(self, active: Tensor) -> bool:
        if active.is_cpu or active.is_mps:  # where one wait costs less than all remaining iterations
            return not active.any()
        if not active.is_cuda or torch.cuda.is_current_stream_capturing():
            return False
        # This copy goes to pinned memory in the background, and is read only once it has arrived.
        flag = active.any().to("cpu", non_blocking=True)
        self._sent.append((torch.cuda.current_stream(active.device).record_event(), flag))
        while self._sent and self._sent[0][0].query():
            if not self._sent.popleft()[1]:
                return True
        return False
