"""What Hydra's submitit launcher leaves open: defaults that suit our runs, waiting and cancelling.

submitit stops waiting at the first job that is killed, and without Slurm's accounting it never learns of
one. So the queue is asked too, for jobs that carry this command's name.
"""

import logging
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager

from omegaconf import DictConfig

from ebmlab.errors import InputError

LARGEST_ARRAY = 1000  # Slurm's default MaxArraySize is 1001
FIRST_POLL_SECONDS, LAST_POLL_SECONDS = 1.0, 30.0
# Each setting with submitit's default, and ours.
_DEFAULTS = {"timeout_min": (60, 240), "max_num_timeout": (0, 100)}


def prepare(settings: DictConfig, given: Collection[str], device: str) -> None:
    """Fill in the launcher's settings, apart from those `given` on the command line."""
    if not all(map(shutil.which, ("sbatch", "srun", "squeue", "scancel"))):
        raise InputError("hydra/launcher=submitit_slurm needs Slurm's commands, and they are not on the PATH")
    if settings.nodes != 1 or settings.tasks_per_node != 1:
        raise InputError("a run is one process: hydra.launcher.nodes and tasks_per_node must be 1")
    defaults = {key: ours for key, (theirs, ours) in _DEFAULTS.items() if settings[key] == theirs}
    extra = {key.replace("-", "_") for key in settings.additional_parameters}

    def unset(*keys: str) -> bool:
        return not any(key in extra or settings.get(key) is not None for key in keys)

    if unset("cpus_per_task", "cpus_per_gpu"):
        defaults["cpus_per_task"] = 1
    if unset("mem_gb", "mem", "mem_per_cpu", "mem_per_gpu"):
        defaults["mem_gb"] = 4
    asks_no_gpu = unset("gpus_per_node", "gpus_per_task", "gpus", "gres")
    if device.startswith("cuda") and asks_no_gpu:
        defaults["gpus_per_node"] = 1
    settings.update({key: value for key, value in defaults.items() if key not in given})
    # Libraries count the node's cores, not the job's.
    threads = settings.cpus_per_task or settings.cpus_per_gpu or 1
    limits = " ".join(f"{library}_NUM_THREADS={threads}" for library in ("OMP", "MKL", "OPENBLAS"))
    # Not every cluster hides a node's GPUs from a job that was given none.
    limits += " CUDA_VISIBLE_DEVICES=" * (device == "auto" and asks_no_gpu)
    settings.setup = [f"export {limits}", *(settings.setup or ())]
    logging.getLogger("submitit").addFilter(lambda record: "sacct error" not in record.getMessage())


class Queue:
    """The user's jobs of one name."""

    def __init__(self, name: str) -> None:
        self._ours = ["--me", f"--name={name}"]

    @contextmanager
    def cancelled_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            subprocess.run(["scancel", *self._ours], check=False)
            raise

    def busy(self) -> bool:
        """Whether a job is waiting or running. A controller that does not answer may have one."""
        return self._arrays() != set()

    def wait(self) -> None:
        pauses = _pauses()
        while self.busy():
            time.sleep(next(pauses))

    def see_through(self, launch: Callable[[], list[str]]) -> list[str]:
        """Launch, and wait until every job has ended. There are no results unless every job gave one."""
        if (earlier := self._arrays("--states=all")) is None:
            raise InputError("Slurm does not answer: try squeue")
        results, submitted = _in_background(launch), False
        for pause in _pauses():
            ended = bool(wait([results], pause).done)
            if ended and not results.exception():
                return results.result()
            submitted = submitted or bool((self._arrays("--states=all") or set()) - earlier)
            if ended and not submitted:
                cause = " ".join(str(results.exception()).split())
                raise InputError(f"the jobs were not submitted: {cause}")
            if ended or (submitted and not self.busy()):
                break
        self.wait()
        wait([results], 2)  # submitit looks for results once a second
        return results.result() if results.done() and not results.exception() else []

    def _arrays(self, *options: str) -> set[str] | None:
        command = ["squeue", "--all", "--noheader", "--format=%F", *self._ours, *options]
        answer = subprocess.run(command, capture_output=True, text=True, check=False)
        return None if answer.returncode else set(answer.stdout.split())


def _pauses() -> Iterator[float]:
    pause = FIRST_POLL_SECONDS
    while True:
        yield pause
        pause = min(1.2 * pause, LAST_POLL_SECONDS)


def _in_background(function: Callable[[], list[str]]) -> Future[list[str]]:
    """Not in an executor, whose threads keep a process from ending."""
    future: Future[list[str]] = Future()

    def work() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future
