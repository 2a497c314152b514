"""Let the solvers run on a GPU without synchronising with it.

Python code that branches on the value of a GPU tensor must wait until the GPU has computed that value.
The helpers here skip or delay such reads, in ways that do not change any result.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_unattended = ContextVar("unattended", default=False)


@contextmanager
def unattended(enabled: bool = True) -> Iterator[None]:
    """Stop this package from reading values from an accelerator, for the duration of the context.

    The results stay the same, but the checks that need a value are skipped. The caller must therefore have
    checked the targets already, and calls that do not converge are counted but not logged.
    """
    token = _unattended.set(enabled)
    try:
        yield
    finally:
        _unattended.reset(token)


def can_read(tensor: Tensor) -> bool:
    """Return whether we may branch on the tensor's values: on the CPU, or outside `unattended`."""
    return tensor.is_cpu or not _unattended.get()


def may_have_any(flags: Tensor) -> bool:
    """Return True if any flag is set, or if the flags cannot be read.

    The branch that this guards must therefore also give the right result when no flag is set.
    """
    return not can_read(flags) or bool(flags.any())


class Finish:
    """Tells a solver's loop when no row is active any more. Make one for each loop, and call it in each pass.

    On CUDA the answer may arrive some iterations late, and while a CUDA graph is captured it never does.
    The loop must leave inactive rows unchanged, so that its result does not depend on when it stops.
    """

    def __init__(self) -> None:
        # Each entry is a CUDA event, and the flag whose copy to the CPU is complete once the event is.
        self._pending: deque[tuple[torch.cuda.Event, Tensor]] = deque()

    def __call__(self, active: Tensor) -> bool:
        """Return True if it is known that none of the `active` flags is set."""
        # On Apple's GPUs, one wait costs less than running all the remaining iterations.
        if active.is_cpu or active.is_mps:
            return not active.any()
        if not active.is_cuda or torch.cuda.is_current_stream_capturing():
            return False
        # This copy goes to pinned memory in the background, and is read only once it has arrived.
        any_active = active.any().to("cpu", non_blocking=True)
        self._pending.append((torch.cuda.current_stream(active.device).record_event(), any_active))
        while self._pending:
            copied, any_active = self._pending[0]
            if not copied.query():
                break
            self._pending.popleft()
            if not any_active:
                return True
        return False
