"""Following runs that other processes carry out, through their folders."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from filelock import Timeout
from rich.console import Console

from ebmlab.errors import InputError
from ebmlab.runs.progress import outcome
from ebmlab.runs.run import Run

KILLED = "its process was killed or crashed, perhaps for want of memory"


class Outcomes:
    """Prints one line for each run, when it has ended."""

    def __init__(self, plans: Sequence[Run], console: Console, on_end: Callable[[Run], None]) -> None:
        self.console, self.on_end = console, on_end
        self._open = {plan.key: (plan, _version(plan)) for plan in plans}

    def remaining(self) -> list[Run]:
        return [plan for plan, _ in list(self._open.values())]

    def end(self, plan: Run, line: str | None = None) -> None:
        if self._open.pop(plan.key, None):
            self.on_end(plan)
            self.console.print(line or outcome(plan, plan.folder.read()))

    def poll(self) -> None:
        for plan, version in list(self._open.values()):
            with suppress(OSError, InputError):  # the job's own line will name the cause
                if _version(plan) != version and not plan.folder.progress.exists():
                    record = plan.folder.read()
                    if record and (record.message or plan.settled()):  # and not just interrupted
                        self.end(plan)

    def record_deaths(self) -> None:
        """End the runs whose process is gone, and did not get to remove its progress file."""
        self.poll()
        for plan in (plan for plan in self.remaining() if plan.folder.progress.exists()):
            with suppress(Timeout, OSError), plan.lock(blocking=False):
                if not plan.folder.progress.exists():  # its process has only now ended
                    continue
                self.end(plan, None if plan.settled() else f"failed: {plan.name}: {KILLED}")
                plan.folder.progress.unlink()
                if (record := plan.folder.read()) and record.status == "running":
                    record.status, record.message = "failed", KILLED
                    plan.folder.write(record)


def _version(plan: Run) -> tuple[int, int] | None:
    with suppress(OSError):
        status = plan.folder.record.stat()
        return status.st_ino, status.st_mtime_ns
    return None
