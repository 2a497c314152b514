"""End the processes that a run forks, such as a DataLoader's workers, when the run's process is gone.

PyTorch's workers look for their parent only between batches, and never end if they are still sending one.
They would go on holding what they inherited: the run's lock, and the pipe by which a pool notices a death.
"""

import os
import threading
import time
from functools import cache

POLL_SECONDS = 0.5


def wait_until_orphaned(parent: int) -> None:
    """Return once `parent` is no longer this process's parent, which means that it has ended."""
    while os.getppid() == parent:
        time.sleep(POLL_SECONDS)


@cache
def end_forks_with_their_parent() -> None:
    """Make every process that this one forks from now on exit when its parent has ended."""
    parent = os.getpid()

    def note_parent() -> None:
        nonlocal parent
        parent = os.getpid()  # The child cannot ask, as its parent may be dead by then.

    def watch_parent() -> None:
        threading.Thread(target=_exit_when_orphaned, args=(parent,), daemon=True).start()

    os.register_at_fork(before=note_parent, after_in_child=watch_parent)


def _exit_when_orphaned(parent: int) -> None:
    wait_until_orphaned(parent)
    os._exit(1)
