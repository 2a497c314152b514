"""One wandb run, on a thread of its own: wandb waits without limit for a service process that may hang."""

import atexit
import os
import threading
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any

PATIENCE_SECONDS = 120.0  # for starting, and for finishing, which includes any uploads
GRACE_SECONDS = 2.0  # for shutting down a service that has already hung


@dataclass
class _Health:
    warned: bool = False
    hung: bool = False  # a stuck thread may hold wandb's locks, so this process is done with wandb


health = _Health()


class WandbThread:
    """Takes the arguments of `wandb.init`. No method raises for wandb, and `log` never waits for it."""

    def __init__(self, **arguments: Any) -> None:
        self.pictures: dict[str, None] = {}  # the keys, in order
        self.tables: dict[str, None] = {}
        self._queue: SimpleQueue[dict[str, Any] | int] = SimpleQueue()  # values, and at last the exit code
        self._started, self._ended = threading.Event(), threading.Event()
        self._id: str | None = None
        self._error: BaseException | None = None
        if not health.hung:
            threading.Thread(target=self._serve, args=(arguments,), daemon=True).start()
            self._wait_for(self._started)  # or its imports would count as training time

    def log(self, values: Mapping[str, Any]) -> None:
        """Numbers, pictures as arrays or paths, and tables as the arguments of `wandb.Table`."""
        if not (health.hung or self._error):
            self._queue.put(dict(values))

    def finish(self, exit_code: int) -> str | None:
        """The wandb run's id, if it got everything."""
        self._queue.put(exit_code)
        self._wait_for(self._ended)
        return self._id

    def _wait_for(self, event: threading.Event) -> None:
        if not health.hung and not event.wait(PATIENCE_SECONDS):
            health.hung, self._error = True, TimeoutError(f"no answer in {PATIENCE_SECONDS:g} s")
            _stop_service()
        if self._error:
            warn_once(self._error)

    def _serve(self, arguments: dict[str, Any]) -> None:
        try:
            run = _start(arguments)
            self._started.set()
            while isinstance(entry := self._queue.get(), dict):
                run.log({name: self._converted(name, value) for name, value in entry.items()})
            run.finish(exit_code=entry)
            self._id = run.id
        except (Exception, SystemExit) as error:
            self._error = error
            _teardown()  # the next run gets a new service
        finally:
            self._started.set()
            self._ended.set()

    def _converted(self, name: str, value: Any) -> Any:
        import wandb

        if isinstance(value, Path) or getattr(value, "ndim", False):
            self.pictures[name] = None
            return wandb.Image(str(value) if isinstance(value, Path) else value)
        if isinstance(value, dict):
            self.tables[name] = None
            return wandb.Table(**value)
        return value


def warn_once(error: BaseException) -> None:
    if not health.warned:
        health.warned = True
        cause = f"{type(error).__name__}: {error}"
        warnings.warn(f"wandb failed, and the runs go on without it: {cause}", RuntimeWarning, stacklevel=1)


def _start(arguments: dict[str, Any]) -> Any:
    if arguments["mode"] == "offline":
        os.environ["WANDB_ERROR_REPORTING"] = "false"
    import wandb

    # Its system monitor probes a cloud metadata address.
    settings = wandb.Settings(silent=True, console="off", x_disable_stats=True, x_disable_meta=True)
    run = wandb.init(**arguments, reinit="finish_previous", settings=settings)
    # The latest hook runs first, so ours takes the place of wandb's, which has no time limit.
    atexit.unregister(_stop_service)
    atexit.register(_stop_service)
    run.define_metric("*", step_metric="step")
    return run


def _stop_service() -> None:
    thread = threading.Thread(target=_teardown, daemon=True)
    with suppress(RuntimeError):  # early releases of Python 3.12 start no thread at exit
        thread.start()
        thread.join(GRACE_SECONDS if health.hung else PATIENCE_SECONDS)


def _teardown() -> None:
    with suppress(Exception, SystemExit):  # it exits with the status of a service that died
        import wandb

        wandb.teardown(exit_code=1)  # for any run that is still open
