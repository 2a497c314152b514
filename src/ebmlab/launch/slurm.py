"""Give Hydra's Slurm launcher defaults that suit our runs, wait for its jobs, and cancel them.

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

LARGEST_ARRAY = 1000  # Slurm's default MaxArraySize is 1001.
MIN_POLL_SECONDS = 1.0
MAX_POLL_SECONDS = 30.0
_SUBMITIT_DEFAULTS = {"timeout_min": 60, "max_num_timeout": 0}
_OUR_DEFAULTS = {"timeout_min": 240, "max_num_timeout": 100}


def prepare(settings: DictConfig, given: Collection[str], device: str) -> None:
    """Fill in the launcher's settings, apart from those `given` on the command line."""
    if not all(map(shutil.which, ("sbatch", "srun", "squeue", "scancel"))):
        raise InputError("hydra/launcher=submitit_slurm needs Slurm's commands, and they are not on the PATH")
    if settings.nodes != 1 or settings.tasks_per_node != 1:
        raise InputError("a run is one process: hydra.launcher.nodes and tasks_per_node must be 1")
    defaults = {key: ours for key, ours in _OUR_DEFAULTS.items() if settings[key] == _SUBMITIT_DEFAULTS[key]}
    extra = {key.replace("-", "_") for key in settings.additional_parameters}

    def none_is_set(*keys: str) -> bool:
        return not any(key in extra or settings.get(key) is not None for key in keys)

    if none_is_set("cpus_per_task", "cpus_per_gpu"):
        defaults["cpus_per_task"] = 1
    if none_is_set("mem_gb", "mem", "mem_per_cpu", "mem_per_gpu"):
        defaults["mem_gb"] = 4
    asks_no_gpu = none_is_set("gpus_per_node", "gpus_per_task", "gpus", "gres")
    if device.startswith("cuda") and asks_no_gpu:
        defaults["gpus_per_node"] = 1
    settings.update({key: value for key, value in defaults.items() if key not in given})
    # Libraries count the node's cores, not the job's.
    threads = settings.cpus_per_task or settings.cpus_per_gpu or 1
    variables = [f"{library}_NUM_THREADS={threads}" for library in ("OMP", "MKL", "OPENBLAS")]
    if device == "auto" and asks_no_gpu:
        variables.append(
            "CUDA_VISIBLE_DEVICES="
        )  # Not every cluster hides the GPUs that a job was not given.
    settings.setup = [f"export {' '.join(variables)}", *(settings.setup or ())]
    logging.getLogger("submitit").addFilter(lambda record: "sacct error" not in record.getMessage())


class Queue:
    """Watch the part of Slurm's queue that holds this user's jobs of one name."""

    def __init__(self, name: str) -> None:
        self._selection = ["--me", f"--name={name}"]

    @contextmanager
    def cancelled_if_interrupted(self) -> Iterator[None]:
        """Cancel the jobs if Ctrl-C or SIGTERM ends the block."""
        try:
            yield
        except KeyboardInterrupt:
            subprocess.run(["scancel", *self._selection], check=False)
            raise

    def is_busy(self) -> bool:
        """Return whether a job is waiting or running. If Slurm does not answer, assume that one is."""
        return self._arrays() != set()

    def wait_until_empty(self) -> None:
        """Wait until no job is waiting or running."""
        pauses = _pauses()
        while self.is_busy():
            time.sleep(next(pauses))

    def launch_and_wait(self, launch: Callable[[], list[str]]) -> list[str]:
        """Call `launch`, and wait until every job has ended. Return their results only if all gave one."""
        earlier = self._arrays("--states=all")
        if earlier is None:
            raise InputError("Slurm does not answer. Run squeue to see why.")
        results = _in_background(launch)
        submitted = False
        for pause in _pauses():
            ended = bool(wait([results], pause).done)
            if ended and not results.exception():
                return results.result()
            if not submitted:
                arrays = self._arrays("--states=all") or set()
                submitted = bool(arrays - earlier)
            if ended and not submitted:
                cause = " ".join(str(results.exception()).split())
                raise InputError(f"the jobs were not submitted: {cause}")
            if ended or (submitted and not self.is_busy()):
                break
        self.wait_until_empty()
        wait([results], 2)  # submitit looks for results once a second.
        return results.result() if results.done() and not results.exception() else []

    def _arrays(self, *options: str) -> set[str] | None:
        """Return the ids of the job arrays that squeue lists, or None if it fails."""
        command = ["squeue", "--all", "--noheader", "--format=%F", *self._selection, *options]
        answer = subprocess.run(command, capture_output=True, text=True, check=False)
        return None if answer.returncode else set(answer.stdout.split())


def _pauses() -> Iterator[float]:
    """Yield ever longer pauses between two looks at the queue, to spare the controller."""
    pause = MIN_POLL_SECONDS
    while True:
        yield pause
        pause = min(1.2 * pause, MAX_POLL_SECONDS)


def _in_background(function: Callable[[], list[str]]) -> Future[list[str]]:
    """Call a function in a daemon thread. An executor's threads would keep the process from ending."""
    future: Future[list[str]] = Future()

    def work() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future
