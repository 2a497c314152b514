"""Try ebmlab on a GPU by running the tests, the benchmarks, and Tables 1 and 2. This needs no network.

Each call resumes where the last one stopped, unless the code has changed since.
"""

import argparse
import hashlib
import json
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

from ebmlab.files.atomic import write_text
from ebmlab.store.manifests import Manifest
from scripts.publish.records import copy_study

ROOT = Path(__file__).parents[1]
STOP_SECONDS = 15  # the time that a stage gets to write its checkpoints
GRACE_SECONDS = 40  # the time that is reserved for stopping a stage and copying its records
SHOWN_LINES = 40
# The other tests are not even collected, as some import extras that a GPU machine may lack.
DEVICE_TESTS = (
    "tests/graphs",
    "tests/experiments/test_host_waits.py",
    "tests/experiments/test_unread_steps.py",
)
# These two programs run in processes of their own, because they import torch.
DESCRIBE_MACHINE = """
import sys, torch
from ebmlab.runs.provenance import hardware, source_state

commit, _ = source_state()
print(hardware(torch.device(sys.argv[1])), "| torch", torch.__version__, "| commit", commit)
"""
MARK_MPS = """
from ebmlab import experiments
from ebmlab.runs.config import default_data_dir
from ebmlab.runs.devices import passed_on_mps

for name in experiments.__all__:
    marker = passed_on_mps(default_data_dir(), f"ebmlab.experiments.{name}")
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.touch()
"""


class Stage(NamedTuple):
    """Describe one command of the check."""

    name: str
    words: Sequence[str | Path]  # the arguments of `python`
    study: str = ""  # the study that it runs, if any

    @property
    def needs_all_to_have_passed(self) -> bool:
        """Tell whether to skip this stage after a failure, as it takes long or marks the device as good."""
        return bool(self.study) or MARK_MPS in self.words


class Outcome(TypedDict):
    """Record how a stage ended. The record is stored as JSON between calls."""

    status: str  # passed, failed or stopped
    seconds: float
    output: str


NOT_BEGUN = Outcome(status="not begun", seconds=0, output="")


def stages(device: str, budget: str, work: Path, overrides: Sequence[str]) -> list[Stage]:
    """Return the stages in their order. The tables' runs go into `work`."""
    tests = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "device"]
    bench = ["--device", device]
    if budget == "smoke":
        bench.append("--brief")
    settings = [f"budget={budget}", f"device={device}", "logger=csv", f"runs_dir={work}", *overrides]
    plan = [
        Stage("The machine", ["-c", DESCRIBE_MACHINE, device]),
        Stage("Device tests", [*tests, *DEVICE_TESTS]),
        Stage("CPU against the device", [*tests, "tests/devices/test_against_cpu.py"]),
        Stage("Kill and resume", [*tests, "tests/devices/test_resume.py"]),
    ]
    if device == "mps":
        plan.append(Stage("Allowing device=auto to take mps", ["-c", MARK_MPS]))
    return [
        *plan,
        Stage("The sampler's speed", ["scripts/bench_sampler.py", *bench]),
        Stage("A Table 2 step's speed", ["scripts/bench_continual.py", *bench]),
        # The `digits` extractor is used because it needs no download.
        Stage(
            "Table 1",
            ["-m", "ebmlab", "reproduce", "table1", "evaluation.extractor=digits", *settings],
            "table1",
        ),
        Stage("Table 2", ["-m", "ebmlab", "reproduce", "table2", *settings], "table2"),
    ]


def attempt(stage: Stage, device: str, log: Path, seconds: float) -> tuple[str, str]:
    """Run a stage, and return its status and the end of its output. After `seconds` it is asked to stop."""
    variables = os.environ | {"EBMLAB_OFFLINE": "1", "EBMLAB_TEST_DEVICE": device, "COLUMNS": "110"}
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, *stage.words], stdout=file, stderr=file, cwd=ROOT, env=variables, process_group=0
        )
    try:
        status = "failed" if process.wait(None if math.isinf(seconds) else seconds) else "passed"
    except (subprocess.TimeoutExpired, KeyboardInterrupt):
        status = "stopped"
        process.terminate()
        try:
            process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
    # If the tests passed, only their count is shown.
    shown = 1 if status == "passed" and "pytest" in stage.words else SHOWN_LINES
    return status, end_of(log, shown)


def end_of(log: Path, count: int) -> str:
    """Return a log's last lines. For a study, leave out the progress lines before its report."""
    lines: list[str] = []
    for line in log.read_text("utf-8", "replace").splitlines():
        if re.match(r"finished: |\d+ runs: ", line):
            lines.clear()
        elif line.strip():
            lines.append(line)
    return "\n".join(lines[-count:]).replace(str(log.parent), "runs")


def report(plan: Sequence[Stage], outcomes: dict[str, Outcome], device: str, budget: str) -> str:
    """Return the text of report.md."""
    lines = [f"# ebmlab on {device}, at budget={budget}\n", "| Stage | Status | Minutes |", "|---|---|---|"]
    for stage in plan:
        outcome = outcomes.get(stage.name, NOT_BEGUN)
        lines.append(f"| {stage.name} | {outcome['status']} | {outcome['seconds'] / 60:.1f} |")
    for name, outcome in outcomes.items():
        lines += [f"\n## {name}\n", "````", outcome["output"], "````"]
    return "\n".join(lines) + "\n"


def code_digest() -> str:
    """Hash the code and the configs, so that a change to them starts the check afresh."""
    paths = (
        path for top in ("src", "configs", "scripts", "tests") for path in sorted((ROOT / top).rglob("*"))
    )
    sources = (path.read_bytes() for path in paths if path.suffix in (".py", ".c", ".h", ".yaml"))
    return hashlib.sha256(b"".join(sources)).hexdigest()


def run_stages(plan: Sequence[Stage], device: str, budget: str, out: Path, work: Path, minutes: float) -> int:
    """Run the stages that have not passed yet. Return 1 if one fails, and 0 even if time runs out."""
    deadline = time.monotonic() + 60 * minutes - GRACE_SECONDS
    state_file = work / "stages.json"
    key = [code_digest(), *(shlex.join(map(str, stage.words)) for stage in plan)]
    state = json.loads(state_file.read_text("utf-8")) if state_file.exists() else {}
    outcomes: dict[str, Outcome] = state["outcomes"] if state.get("key") == key else {}
    log = work / "stage.log"
    failures = out / "failures.log"
    work.mkdir(parents=True, exist_ok=True)
    out.mkdir(parents=True, exist_ok=True)
    failures.unlink(missing_ok=True)

    has_failed = False
    is_out_of_time = False
    for stage in plan:
        earlier = outcomes.get(stage.name, NOT_BEGUN)
        if earlier["status"] == "passed":
            continue
        is_out_of_time = is_out_of_time or time.monotonic() >= deadline
        if is_out_of_time or (has_failed and stage.needs_all_to_have_passed):
            break
        print(f"{stage.name}: ", end="", flush=True)
        began = time.monotonic()
        status, output = attempt(stage, device, log, deadline - began)
        seconds = time.monotonic() - began
        if stage.study:  # A study resumes, whereas any other stage starts again.
            seconds += earlier["seconds"]
        outcomes[stage.name] = Outcome(status=status, seconds=seconds, output=output)
        write_text(state_file, json.dumps({"key": key, "outcomes": outcomes}))
        print(status, flush=True)
        if status == "failed":
            print(output, flush=True)
            with failures.open("ab") as file:
                file.write(f"\n## {stage.name}\n".encode() + log.read_bytes())
            has_failed = True
        is_out_of_time = status == "stopped"
        manifest = work / "studies" / f"{stage.study}-{budget}.json"
        if stage.study and manifest.exists():
            copy_study(Manifest.read(manifest), work, out)

    write_text(out / "report.md", report(plan, outcomes, device, budget))
    if has_failed:
        summary = f"Something failed, and {failures} has all of its output"
    elif is_out_of_time:
        summary = "Out of time: run it again to resume"
    else:
        summary = "All passed"
    print(f"{summary}. See {out / 'report.md'}")
    return 1 if has_failed else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--budget", default="paper", choices=["smoke", "quick", "standard", "paper"])
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop cleanly within this time")
    parser.add_argument("--out", type=Path, default=Path("gpu-check"), help="for the records and the report")
    parser.add_argument("overrides", nargs="*", help="for both tables, such as study.seeds.paper=3")
    given = parser.parse_args()
    if 60 * given.minutes <= GRACE_SECONDS:
        parser.error(f"--minutes must leave more than the {GRACE_SECONDS} s that stopping may take")
    work = ROOT / "runs" / f"check-{given.device.replace(':', '')}-{given.budget}"
    plan = stages(given.device, given.budget, work, given.overrides)
    return run_stages(plan, given.device, given.budget, given.out.absolute(), work, given.minutes)


if __name__ == "__main__":
    sys.exit(main())
