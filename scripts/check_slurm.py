"""Run a study as job arrays on a real one-node Slurm, disturb it, and compare it with a local run.

    sudo .venv/bin/python scripts/check_slurm.py

It needs Debian's slurmctld, slurmd, slurm-client, munge and iproute2. The daemons live in a private network
namespace with only loopback, keep their files in a temporary folder, and end with this script.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ebmlab.store.records import Record

CLUSTER = """
ClusterName=ebmlab
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
KillWait=5
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000
PartitionName=tiny Nodes=ALL Default=YES State=UP
"""
# This stands for a user's class in the working folder. It logs each step, and can be slowed down by a file.
MODULE = """
import os, pathlib, time
from ebmlab.continual import ExperienceReplay

class Replay(ExperienceReplay):
    def __init__(self, capacity: int, dies: bool = False):
        super().__init__(capacity)
        self.dies = dies

    def extend(self, batch):
        if self.dies:
            os.kill(os.getpid(), 9)
        with open(f"steps{batch.seed}", "a") as notes:
            print(batch.step, os.environ.get("SLURM_JOB_ID", "local"), os.getpid(), file=notes)
        if pathlib.Path(f"slow{batch.seed}").exists():
            time.sleep(1)
        return super().extend(batch)
"""
STEPS = 150
STUDY_START = f"""
title: A study for a cluster
base: [experiment=continual, data=file, data.path=tints.npz, experiment.tasks=3, energy=softmax_conv]
columns: [{{name: accuracy, metric: accuracy}}, {{name: diversity, metric: diversity}}]
rows:
  - {{name: own, overrides: [loss=replay, loss._target_=mine.Replay, experiment.aware_steps={STEPS // 3}]}}
"""
STUDIES = {
    "sound": f"""{STUDY_START}
  - name: pretrained
    overrides: [energy=masked, "experiment.pretraining=['data=file','data.path=tints.npz']"]
seeds: {{smoke: 2}}
""",
    "mortal": f"""{STUDY_START}
  - {{name: dies, overrides: [loss=replay, loss._target_=mine.Replay, +loss.dies=true]}}
seeds: {{smoke: 1}}
""",
}
ON_SLURM = ("hydra/launcher=submitit_slurm", "hydra.launcher.partition=tiny")


def output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def until(condition: Callable[[], Any], what: str, seconds: float = 600) -> None:
    """Wait for a condition, and fail the check if it does not come about in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"FAILED: no sign of {what}")
        time.sleep(0.3)


def check(holds: bool, what: str) -> None:
    """Print whether something holds, and end the script if it does not."""
    print(f"{'ok' if holds else 'FAILED'}: {what}", flush=True)
    if not holds:
        sys.exit(1)


@contextmanager
def running(*command: str, **options: Any) -> Iterator[subprocess.Popen]:
    """Start a process, and terminate it when the block ends."""
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def cluster(folder: Path) -> Iterator[None]:
    """Run Slurm's daemons for as long as the block lasts, with their files in `folder`."""
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # Without a second address, getaddrinfo assumes that the machine has no IPv4.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    (folder / "slurm.conf").write_text(CLUSTER.format(host=socket.gethostname().split(".")[0], folder=folder))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    subprocess.run(["mungekey", "--create", f"--keyfile={folder}/munge.key"], check=True)
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "daemons.log").open("w"))
        munged = ("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        for daemon in (munged, ("slurmctld", "-D"), ("slurmd", "-D")):
            stack.enter_context(running(*daemon, stdout=log, stderr=log))
            until((folder / "munge.socket").exists, "munge", 30)
        until(lambda: output("sinfo", "--noheader", "--format=%T") == "idle", "an idle node", 60)
        try:
            yield
        finally:
            output("scancel", "--me")
            until(queue_is_empty, "an empty queue", 60)


def queue_is_empty() -> bool:
    return not output("squeue", "--noheader")


def reproduce(study: str, runs_dir: str, *words: str, **options: Any) -> Any:
    """Return a context in which `ebmlab reproduce` runs the study at the smoke budget."""
    command = ["reproduce", study, "-cd", ".", "budget=smoke", "logger=csv", f"runs_dir={runs_dir}", *words]
    return running(sys.executable, "-m", "ebmlab", *command, stdout=subprocess.DEVNULL, **options)


def steps(seed: int) -> list[list[str]]:
    """Return the number, the job and the process of each step that the user's class has begun."""
    notes = Path(f"steps{seed}")
    return [line.split() for line in notes.read_text().splitlines()] if notes.exists() else []


def records(runs_dir: str) -> dict[str, Record]:
    return {path.parent.name: Record.read(path) for path in Path(runs_dir).glob("*/record.json")}


def check_requeueing() -> None:
    """Check that requeued jobs resume, and that the study then equals a local run of it."""
    for seed in (0, 1):
        Path(f"slow{seed}").touch()
    # USR2 is the signal that Slurm sends shortly before a job's time is up.
    disturbances = (("scontrol", "requeue"), ("scancel", "--signal=USR2"))
    with reproduce("sound", "cluster", *ON_SLURM) as study:
        for seed, disturbance in enumerate(disturbances):
            until(lambda seed=seed: len(steps(seed)) >= 5, "training")
            subprocess.run([*disturbance, steps(seed)[0][1]], check=True)
        for seed in (0, 1):
            until(lambda seed=seed: len({process for *_, process in steps(seed)}) > 1, "the requeued job")
            Path(f"slow{seed}").unlink()
        check(study.wait() == 0, "the study finished on Slurm")
    for seed, disturbance in enumerate(disturbances):
        numbers, jobs, processes = zip(*steps(seed), strict=True)
        resumed = int(numbers[processes.index(processes[-1])])
        went_on = len(set(jobs)) == 1 and 5 <= resumed < STEPS and int(numbers[-1]) == STEPS - 1
        repeated = len(numbers) - STEPS
        check(
            went_on, f"after {' '.join(disturbance)} the job went on at step {resumed}; {repeated} repeated"
        )
    arrays = sorted({path.name.split("_")[0] for path in Path("cluster").glob("sweeps/*/.submitit/*_*/")})
    starts = sorted(records("cluster").values(), key=lambda record: record.provenance.started)
    check(starts[0].config["experiment"]["name"] == "pretraining", "the needed run went first")
    check(len(arrays) == 1 and len(starts) == 5, "the other four were one job array")

    one_core = {min(os.sched_getaffinity(0))}  # The local run gets one core, as a Slurm job does.
    with reproduce("sound", "local", preexec_fn=lambda: os.sched_setaffinity(0, one_core)) as study:
        check(study.wait() == 0, "the study finished locally")
    tables = {Path(runs_dir, "reports/sound.csv").read_text() for runs_dir in ("cluster", "local")}
    check(len(tables) == 1, f"the tables are the same:\n{min(tables)}")
    curves = [
        {p.parent.name: p.read_text() for p in Path(d).glob("*/metrics.csv")} for d in ("cluster", "local")
    ]
    check(curves[0] == curves[1], "so are all curves")


def check_failures() -> None:
    """Check a wrong partition, a killed command, an interrupted command and a job that dies."""
    with reproduce("mortal", "lost", ON_SLURM[0], "hydra.launcher.partition=absent") as study:
        check(study.wait() == 2, "a wrong partition is bad input")
    Path("steps0").unlink(missing_ok=True)
    Path("slow0").touch()
    with reproduce("mortal", "lost", *ON_SLURM) as study:
        until(lambda: steps(0), "training")
        study.kill()
    with reproduce("mortal", "lost", *ON_SLURM, stderr=subprocess.PIPE, text=True) as study:
        check(any("in the queue already" in line for line in study.stderr), "a second command finds the jobs")
        study.send_signal(signal.SIGTERM)
        check(study.wait() == 130, "it can be interrupted")
    until(queue_is_empty, "an empty queue", 60)
    check(0 < len(steps(0)) < STEPS, f"that cancelled the job, after {len(steps(0))} steps")
    Path("slow0").unlink()
    with reproduce("mortal", "lost", *ON_SLURM) as study:
        check(study.wait() == 1, "a job that dies gives exit code 1")
    statuses = sorted(record.status for record in records("lost").values())
    check(statuses == ["failed", "finished"], "it is recorded as failed, and the other run finished")


def check_sweep() -> None:
    """Check a plain sweep, in a folder whose name needs quoting for Hydra's parser and for shells."""
    folder = "lr=0.1 (é)"
    words = ("train", "-m", "seed=0,1", "experiment=bounds", "budget=smoke", f"runs_dir={folder}", *ON_SLURM)
    with running(sys.executable, "-m", "ebmlab", *words) as sweep:
        check(sweep.wait() == 0 and len(records(folder)) == 2, "`train -m` finished on Slurm")
    check(len(list(Path(folder).glob("sweeps/*/.submitit/*_*/"))) == 2, "as a job array")


def write_inputs() -> None:
    """Write the data, the user's module and the studies into the working folder."""
    chance = np.random.default_rng(0)
    labels = np.arange(240) % 6
    images = chance.integers(40, size=(6, 16, 16, 3))[labels] + chance.integers(200, size=(240, 16, 16, 3))
    x_train, x_test = np.split(images.astype("u1"), [180])
    np.savez("tints.npz", x_train=x_train, y_train=labels[:180], x_test=x_test, y_test=labels[180:])
    Path("mine.py").write_text(MODULE)
    Path("study").mkdir()
    for name, text in STUDIES.items():
        Path(f"study/{name}.yaml").write_text(text)


def main() -> None:
    if "--inside" not in sys.argv:
        os.execvp("unshare", ["unshare", "--net", sys.executable, __file__, "--inside"])
    if output("ip", "-oneline", "link", "show", "up"):
        sys.exit("This is not a fresh network namespace. Run the script without --inside.")
    os.environ["EBMLAB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory() as folder, chdir(folder), cluster(Path(folder)):
        write_inputs()
        check_requeueing()
        check_failures()
        check_sweep()


if __name__ == "__main__":
    main()
