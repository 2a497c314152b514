"""Kill real training processes at seeded moments, resume each run, and compare its results bit for bit.

    python scripts/check_kills.py --kills 50
    unshare -rm sh -c 'mount -t tmpfs -o size=64m none /mnt && python scripts/check_kills.py --full-disk /mnt'

A kill is SIGKILL, at a random function call within one phase of the run, or from outside at a random time.
Every process is forked from this one, which has imported torch, and checkpoints after each step.
"""

import argparse
import gc
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import chdir, suppress
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from ebmlab.runs.checks import Checker
from ebmlab.runs.config import compose, plain, search_path
from ebmlab.runs.execute import execute
from ebmlab.runs.ours.fit import load_data
from ebmlab.runs.ours.score import score
from ebmlab.runs.run import Run
from ebmlab.store.records import RunFolder, write_curves
from ebmlab.training import checkpoints, resume

IMAGES = "experiment=continual data=file data.path=tints.npz experiment.tasks=3 experiment.log_every=2"
TAGS = "experiment=multilabel data=file data.path=tags.npz experiment.log_every=2"
CASES = {
    "mnist": "data=digits beta=1e-8 experiment.weight_averaging=0.9 energy.width=4",
    "replay": f"{IMAGES} energy=softmax_conv loss=replay loss.capacity=20 experiment.boundaries=agnostic",
    "ewc": f"{IMAGES} energy=softmax_conv loss=online_ewc experiment.aware_steps=3",
    "quadratic": f"{IMAGES} energy=quadratic",
    "pretrained": f"{IMAGES} energy=masked experiment.pretraining=['data=file','data.path=tints.npz']",
    "multilabel": f"{TAGS} beta=1e-6 experiment.steps=5",
    "baseline": f"{TAGS} energy=logistic_regression",
    "imitation": "experiment=imitation data=file data.path=walks.npz experiment.steps=5",
    "swiss_roll": "experiment=swiss_roll energy=small_mlp beta=1e-8 evaluation.samples=200",
    "bounds": "experiment=bounds beta=1e-6",
    "options": "experiment=toy optimizer=sgd scheduler=cosine trainer.val_check_interval=3",
}
# Each phase lasts for one call of a function. The keys are the names or code objects of those functions.
PHASES = {
    "advance": "training",  # Lightning's loop, without its set-up
    score.__code__: "scoring",
    checkpoints.save.__code__: "checkpoint write",
    write_curves.__code__: "curves write",
    RunFolder.write.__code__: "record write",
}
PHASE_AFTER = {"training": "wrap-up", "scoring": "storing scores"}
ANY_TIME = "any time"
LARGEST_DISK = 256 * 2**20
FORK = multiprocessing.get_context("fork")


class Watch:
    """Count the function calls and returns in each phase of a run, and call `harm` at one of them."""

    def __init__(self, moment: tuple[str, int] | None = None, harm: Callable[[], None] | None = None) -> None:
        self.moment = moment  # a phase, and the number of the event in it at which to call `harm`
        self.harm = harm
        self.counts: Counter[str] = Counter()
        self.stack: list[tuple[FrameType | None, str]] = [(None, "start-up")]

    def __call__(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "call":
            self._on_call(frame)
        elif event == "return" and frame is self.stack[-1][0]:
            _, ended = self.stack.pop()
            if ended in PHASE_AFTER:
                self.stack[0] = (None, PHASE_AFTER[ended])
        _, phase = self.stack[-1]
        self.counts[phase] += 1
        if self.harm and (phase, self.counts[phase]) == self.moment:
            self.harm()

    def _on_call(self, frame: FrameType) -> None:
        phase = self._phase(frame)
        if phase:
            self.stack.append((frame, phase))
        elif frame.f_code is load_data.__code__:  # Start-up begins again after a prerequisite run.
            self.stack[0] = (None, "start-up")

    @staticmethod
    def _phase(frame: FrameType) -> str | None:
        phase = PHASES.get(frame.f_code) or PHASES.get(frame.f_code.co_name)
        saves_model = phase == "checkpoint write" and frame.f_locals["path"].name == "model.pt"
        return "model write" if saves_model else phase


def start(run: Run, watch: Watch | None = None, counts: Any = None) -> Any:
    """Start the run in a forked process, which puts the watch's counts in `counts`. Return the process."""

    def work() -> None:
        sys.setprofile(watch)
        try:
            record = execute(run)
        except OSError:  # Not even the folder or the lock fitted on the disk.
            sys.exit(1)
        finally:
            sys.setprofile(None)
        if watch and counts:
            counts.put(watch.counts)
        sys.exit(0 if record.status == "finished" else 1)

    process = FORK.Process(target=work)
    process.start()
    return process


def exit_code(process: Any) -> int:
    process.join()
    return process.exitcode


def results(runs_dir: Path) -> dict[str, Any]:
    """Read every file that the runs left, so that a stray draft or checkpoint shows as a difference."""
    found = {}
    for folder in (record.parent for record in runs_dir.glob("*/record.json")):
        for path in filter(Path.is_file, folder.rglob("*")):
            if path.name == "record.json":
                content = RunFolder(folder).read().model_dump(include={"status", "metrics", "evaluations"})
            elif path.name == "model.pt":
                content = _exact(checkpoints.load(path))
            else:
                content = path.read_bytes()
            found[str(path.relative_to(runs_dir))] = content
    return found


def _exact(value: Any) -> Any:
    """Turn a checkpoint's content into values that are equal only if their bits are."""
    if isinstance(value, dict):
        return {name: _exact(item) for name, item in value.items()}
    return (value.shape, value.numpy().tobytes()) if isinstance(value, torch.Tensor) else repr(value)


class Case:
    """Hold one kind of run, with its results when undisturbed and the length of each of its phases."""

    def __init__(self, name: str, run: Run) -> None:
        self.name = name
        self.run = run
        record = execute(run)  # This also imports the modules that the forked processes will need.
        if record.status != "finished":
            sys.exit(f"{self.name}: {record.message}")
        self.expected = results(self.run.runs_dir)
        gc.freeze()
        self.clear()
        counts = FORK.SimpleQueue()
        began = time.monotonic()
        if exit_code(start(self.run, Watch(), counts)):
            sys.exit(f"{self.name} failed in a forked process")
        self.counts = counts.get()
        self.seconds = time.monotonic() - began

    def clear(self) -> None:
        shutil.rmtree(self.run.runs_dir, ignore_errors=True)

    def moment(self, phase: str, chance: random.Random) -> tuple[str, int]:
        """Draw one of the function calls in a phase."""
        return phase, chance.randint(1, self.counts[phase])

    def killed(self, phase: str, chance: random.Random) -> bool:
        """Start the run and kill it in a phase. Return whether that happened before it had finished."""
        if phase == ANY_TIME:
            process = start(self.run)
            process.join(chance.uniform(0, self.seconds / 2))
            process.kill()
        else:
            watch = Watch(self.moment(phase, chance), lambda: os.kill(os.getpid(), signal.SIGKILL))
            process = start(self.run, watch)
        return exit_code(process) == -signal.SIGKILL and not self.run.is_done()

    def ends_the_same(self, harm: str) -> bool:
        """Resume the run, print a line on it, and return whether its results are the undisturbed ones."""
        paths = self.run.folder.checkpoints.glob("*.pt")
        step = max((checkpoints.load(path)["global_step"] for path in paths), default=0)
        left = "its model" if self.run.folder.model.exists() else f"step {step}"
        code = exit_code(start(self.run))
        found = results(self.run.runs_dir)
        differing = [name for name in {*found, *self.expected} if found.get(name) != self.expected.get(name)]
        verdict = f"DIFFERS: exit {code}, {differing}" if code or differing else "identical"
        print(f"{self.name:<11} {harm:<48} from {left:<10} {verdict}", flush=True)
        return not (code or differing)


def kill(case: Case, phase: str, chance: random.Random) -> bool:
    """Kill the run in a phase, and sometimes again as it resumes. Return whether it ends the same."""
    phase = phase if phase in case.counts else ANY_TIME
    case.clear()
    while not case.killed(phase, chance):
        case.clear()
    harm = f"killed in {phase}"
    if chance.random() < 0.3 and case.killed("start-up", chance):
        harm += ", and on resuming"
    return case.ends_the_same(harm)


def race(case: Case) -> bool:
    """Start the run in two processes at once. Return whether it trained only once, and ends the same."""
    case.clear()
    codes = [exit_code(process) for process in [start(case.run), start(case.run)]]
    attempts = case.run.folder.read().provenance.attempts
    return case.ends_the_same(f"two at once, trained {attempts} time") and (codes, attempts) == ([0, 0], 1)


def fill_disk(case: Case, phase: str, chance: random.Random) -> bool:
    """Fill the disk in a phase, so that the run fails. Return whether it ends the same once there is room."""
    phase = phase if phase in case.counts else "start-up"
    ballast = case.run.runs_dir.with_name("ballast")

    def fill() -> None:
        with suppress(OSError), ballast.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(2**20))

    while True:
        case.clear()
        failed = exit_code(start(case.run, Watch(case.moment(phase, chance), fill))) == 1
        ballast.unlink(missing_ok=True)
        if failed:
            return case.ends_the_same(f"disk full in {phase}")
        # Late in a run, the files that it deletes free enough space for it to finish, so try another phase.
        phase = chance.choice(list(case.counts))


def write_data() -> None:
    """Write the small data files that the cases read."""
    chance = np.random.default_rng(0)
    labels = np.arange(240) % 6
    images = chance.integers(200, size=(6, 16, 16, 3))[labels] + chance.integers(50, size=(240, 16, 16, 3))
    x_train, x_test = np.split(images.astype("u1"), [180])
    np.savez("tints.npz", x_train=x_train, y_train=labels[:180], x_test=x_test, y_test=labels[180:])
    x = chance.normal(size=(300, 12))
    np.savez("tags.npz", X=x, Y=(x[:, :3] > 0).astype(int))
    np.savez("walks.npz", observations=x, actions=np.tanh(x[:, :2]), episode_ends=np.arange(30, 301, 30))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--full-disk", type=Path, help="a small file system to fill, twice for each case")
    given = parser.parse_args()
    if given.full_disk and shutil.disk_usage(given.full_disk).total > LARGEST_DISK:
        parser.error(f"--full-disk must be a file system of at most {LARGEST_DISK >> 20} MiB")
    threadpool_limits(1)  # A forked process does not inherit its parent's threads.
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    resume.CHECKPOINT_SECONDS = 0
    chance = random.Random(given.seed)

    with tempfile.TemporaryDirectory(dir=given.full_disk) as folder, chdir(folder):
        write_data()
        cases = []
        for name in given.cases:
            with search_path(None):
                config = compose(["budget=smoke", "logger=csv", *CASES[name].split()])
                cases.append(Case(name, Checker().check(plain(config))))
            cases[-1].clear()
        phases = [*sorted({phase for case in cases for phase in case.counts}), "training", ANY_TIME]
        pairs = zip(itertools.cycle(cases), _shuffled_forever(phases, chance))
        disk_trials = 2 * len(cases) if given.full_disk else 0
        checks = {
            "kills": [kill(*next(pairs), chance) for _ in range(given.kills)],
            "races": [race(case) for case in cases],
            "full disks": [fill_disk(*next(pairs), chance) for _ in range(disk_trials)],
        }
    print("; ".join(f"{sum(passed)} of {len(passed)} {name}" for name, passed in checks.items()), "identical")
    return 0 if all(map(all, checks.values())) else 1


def _shuffled_forever(phases: list[str], chance: random.Random) -> Iterator[str]:
    while True:
        yield from chance.sample(phases, len(phases))


if __name__ == "__main__":
    sys.exit(main())
