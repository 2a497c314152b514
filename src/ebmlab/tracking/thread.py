"""Make every call to wandb in one thread, so that a wandb that fails or hangs never costs a run."""

import atexit
import os
import threading
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

PATIENCE_SECONDS = 120.0  # the longest wait for one call, including the uploads when a run finishes
GRACE_SECONDS = 2.0  # the longest wait for shutting down a service that has already hung
# A wandb agent or a parent's run leaves these WANDB_ variables, which would merge all our runs into one.
_INHERITED_RUN = ("RUN_ID", "NAME", "RUN_GROUP", "RESUME", "RESUME_FROM", "FORK_FROM")
_INHERITED_SWEEP = ("SWEEP_ID", "SWEEP_PARAM_PATH", "LAUNCH")

RunFunction = Callable[[Any], Any]  # It is called with the `wandb.Run`.


@dataclass
class Health:
    """Record what has gone wrong with wandb in this process."""

    warned_of_failure: bool = False
    warned_of_refusal: bool = False
    hung: bool = False  # A stuck thread may hold wandb's locks, so this process does not use wandb again.


health = Health()


@dataclass
class _Call:
    function: RunFunction
    is_essential: bool  # If an essential call fails, the wandb run is given up.
    result: Any = None
    done: threading.Event = field(default_factory=threading.Event)


class WandbThread:
    """Start one wandb run with the arguments of `wandb.init`, and make the calls to it in order.

    No method raises an error of wandb's, or waits for longer than `PATIENCE_SECONDS`.
    """

    def __init__(self, **arguments: object) -> None:
        self.run: Any = None  # the `wandb.Run`, once it has started
        # The keys that were logged with images and with tables. These dicts serve as ordered sets.
        self.image_keys: dict[str, None] = {}
        self.table_keys: dict[str, None] = {}
        self._calls: SimpleQueue[_Call | None] = SimpleQueue()
        self._failure: BaseException | None = None
        self._refusal: BaseException | None = None
        self._has_finished = False
        self._process_id = os.getpid()
        self._thread = threading.Thread(target=self._serve, daemon=True)

        def start(_: None) -> None:
            self.run = _start_run(arguments)

        if not health.hung:
            self._thread.start()
            # Without this wait, wandb's imports would count as training time.
            self._wait_for(self._submit(start, is_essential=True))

    @property
    def is_working(self) -> bool:
        """Return whether calls reach wandb. A forked process, such as a loader's worker, has no thread."""
        return not (health.hung or self._failure or self._has_finished) and os.getpid() == self._process_id

    def send(self, function: RunFunction, is_essential: bool = True) -> None:
        """Queue a call, and return without waiting for it."""
        self._submit(function, is_essential)

    def call(self, function: RunFunction, default: Any = None) -> Any:
        """Make a call and return its result, or `default` if wandb refuses it or does not answer."""
        if threading.current_thread() is self._thread:  # wandb's own code has come back through `wandb.run`.
            return function(self.run)
        return self._wait_for(self._submit(function, is_essential=False, default=default))

    def note_media(self, values: Mapping[str, object]) -> None:
        """Remember which of the logged keys hold images and which hold tables. Dashboards need that."""
        import wandb

        for key, value in values.items():
            first = value[0] if isinstance(value, list) and value else value
            if isinstance(first, wandb.Image):
                self.image_keys[key] = None
            elif isinstance(first, wandb.Table):
                self.table_keys[key] = None

    def finish(self, exit_code: int) -> str | None:
        """End the wandb run. Return its id if every essential call reached it, and otherwise None."""

        def finish_run(run: Any) -> str:
            run.finish(exit_code=exit_code)
            return str(run.id)

        call = self._submit(finish_run, is_essential=True)
        self._has_finished = True
        self._calls.put(None)
        run_id: str | None = self._wait_for(call)
        return run_id

    def _submit(self, function: RunFunction, is_essential: bool, default: Any = None) -> _Call:
        call = _Call(function, is_essential, default)
        if self.is_working:
            self._calls.put(call)
        else:
            call.done.set()
        return call

    def _wait_for(self, call: _Call) -> Any:
        if not call.done.wait(PATIENCE_SECONDS):
            health.hung = True
            self._failure = TimeoutError(f"no answer in {PATIENCE_SECONDS:g} s")
            _stop_service()
        if self._failure:
            warn_of_failure(self._failure)
        elif self._refusal:
            _warn_of_refusal(self._refusal)
        return call.result

    def _serve(self) -> None:
        while call := self._calls.get():
            try:
                if not self._failure:
                    call.result = call.function(self.run)
            except (Exception, SystemExit) as error:
                if call.is_essential:
                    _teardown()  # The next run gets a new service.
                    self._failure = error
                else:
                    self._refusal = self._refusal or error
            finally:
                call.done.set()


def warn_of_failure(error: BaseException) -> None:
    """Warn that wandb has failed, once in each process."""
    if not health.warned_of_failure:
        health.warned_of_failure = True
        _warn("wandb failed, and the runs go on without it", error)


def _warn_of_refusal(error: BaseException) -> None:
    if not health.warned_of_refusal:
        health.warned_of_refusal = True
        _warn("wandb refused a logging call, and the run goes on without that value", error)


def _warn(text: str, error: BaseException) -> None:
    warnings.warn(f"{text}: {type(error).__name__}: {error}", RuntimeWarning, stacklevel=1)


def _start_run(arguments: Mapping[str, Any]) -> Any:
    if arguments["mode"] == "offline":
        os.environ["WANDB_ERROR_REPORTING"] = "false"
    for name in (*_INHERITED_RUN, *_INHERITED_SWEEP):
        os.environ.pop(f"WANDB_{name}", None)
    import wandb

    # The system monitor is off because it probes a cloud metadata address.
    settings = wandb.Settings(silent=True, console="off", x_disable_stats=True, x_disable_meta=True)
    # With "create_new", `wandb.run` and `wandb.log` do not become ways around this thread.
    run = wandb.init(**arguments, reinit="create_new", settings=settings)
    # The latest exit hook runs first, so ours takes the place of wandb's, which has no time limit.
    atexit.unregister(_stop_service)
    atexit.register(_stop_service)
    run.define_metric("*", step_metric="step")
    return run


def _stop_service() -> None:
    """Shut down wandb's background process, and give up on that after a while."""
    thread = threading.Thread(target=_teardown, daemon=True)
    with suppress(RuntimeError):  # Early releases of Python 3.12 start no thread at exit.
        thread.start()
        thread.join(GRACE_SECONDS if health.hung else PATIENCE_SECONDS)


def _teardown() -> None:
    with suppress(Exception, SystemExit):  # wandb exits with the status of a service that has died.
        import wandb

        wandb.teardown(exit_code=1)  # The code goes to any run that is still open.
