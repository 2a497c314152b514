"""Try ebmlab on a GPU: the tests, the benchmarks, then Tables 1 and 2. It needs no network.

Each call goes on where the last one stopped, unless the code has changed since.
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
STOP_SECONDS, GRACE_SECONDS = 15, 40  # for a stage to write its checkpoints; and to copy its records too
SHOWN_LINES = 40
FACTS = (
    "import sys, torch; from ebmlab.runs.provenance import hardware, source_state;"
    "print(hardware(torch.device(sys.argv[1])), '| torch', torch.__version__, '| commit', source_state()[0])"
)
MARK_MPS = (
    "import ebmlab.experiments as ours, ebmlab.runs.devices as devices;"
    "from ebmlab.runs.config import default_data_dir;"
    "paths = [devices.passed_on_mps(default_data_dir(), f'ebmlab.experiments.{n}') for n in ours.__all__];"
    "[(path.parent.mkdir(parents=True, exist_ok=True), path.touch()) for path in paths]"
)


class Stage(NamedTuple):
    name: str
    words: Sequence[str | Path]  # after `python`
    study: str = ""


class Outcome(TypedDict):
    status: str  # passed, failed or stopped
    seconds: float
    output: str


def stages(device: str, budget: str, work: Path, overrides: Sequence[str]) -> list[Stage]:
    tests = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "device"]
    bench = ["--device", device, *["--brief"] * (budget == "smoke")]
    settings = [f"budget={budget}", f"device={device}", "logger=csv", f"runs_dir={work}", *overrides]
    return [
        Stage("The machine", ["-c", FACTS, device]),
        Stage("Device tests", [*tests, "--ignore=tests/devices"]),
        Stage("CPU against the device", [*tests, "tests/devices/test_against_cpu.py"]),
        Stage("Kill and resume", [*tests, "tests/devices/test_resume.py"]),
        *[Stage("Allowing device=auto to take mps", ["-c", MARK_MPS])] * (device == "mps"),
        Stage("The sampler's speed", ["scripts/bench_sampler.py", *bench]),
        Stage("A Table 2 step's speed", ["scripts/bench_continual.py", *bench]),
        # The digits' extractor is the one that needs no download.
        Stage(
            "Table 1",
            ["-m", "ebmlab", "reproduce", "table1", "evaluation.extractor=digits", *settings],
            "table1",
        ),
        Stage("Table 2", ["-m", "ebmlab", "reproduce", "table2", *settings], "table2"),
    ]


def attempt(stage: Stage, device: str, log: Path, seconds: float) -> tuple[str, str]:
    """The stage's status and the end of its output. Out of time, it is asked to stop."""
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
    lines = [line for line in log.read_text("utf-8", "replace").splitlines() if line.strip()]
    # A study's own lines follow its last run's; a passed test run needs only its count.
    start = max(
        (i + 1 for i, line in enumerate(lines) if re.match(r"finished: |\d+ runs: ", line)), default=0
    )
    shown = 1 if status == "passed" and "pytest" in stage.words else SHOWN_LINES
    return status, "\n".join(lines[start:][-shown:]).replace(str(log.parent), "runs")


def report(plan: Sequence[Stage], outcomes: dict[str, Outcome], device: str, budget: str) -> str:
    lines = [f"# ebmlab on {device}, at budget={budget}\n", "| Stage | Status | Minutes |", "|---|---|---|"]
    for stage in plan:
        outcome = outcomes.get(stage.name) or Outcome(status="not begun", seconds=0, output="")
        lines.append(f"| {stage.name} | {outcome['status']} | {outcome['seconds'] / 60:.1f} |")
    for name, outcome in outcomes.items():
        lines += [f"\n## {name}\n", "````", outcome["output"], "````"]
    return "\n".join(lines) + "\n"


def code_digest() -> str:
    paths = (
        path for top in ("src", "configs", "scripts", "tests") for path in sorted((ROOT / top).rglob("*"))
    )
    sources = (path.read_bytes() for path in paths if path.suffix in (".py", ".c", ".h", ".yaml"))
    return hashlib.sha256(b"".join(sources)).hexdigest()


def run_stages(plan: Sequence[Stage], device: str, budget: str, out: Path, work: Path, minutes: float) -> int:
    """Return 0 if nothing has failed, whether or not the time was enough."""
    deadline, state_file = time.monotonic() + 60 * minutes - GRACE_SECONDS, work / "stages.json"
    key = [code_digest(), *(shlex.join(map(str, stage.words)) for stage in plan)]
    state = json.loads(state_file.read_text("utf-8")) if state_file.exists() else {}
    outcomes: dict[str, Outcome] = state["outcomes"] if state.get("key") == key else {}
    work.mkdir(parents=True, exist_ok=True)
    failed, ended = False, True
    for stage in plan:
        earlier = outcomes.get(stage.name) or Outcome(status="not begun", seconds=0, output="")
        if earlier["status"] == "passed":
            continue
        # Nothing that takes long, or that vouches for the device, follows a failure.
        if not ended or time.monotonic() >= deadline or (failed and (stage.study or MARK_MPS in stage.words)):
            ended = False
            break
        print(f"{stage.name}: ", end="", flush=True)
        began = time.monotonic()
        status, output = attempt(stage, device, work / "stage.log", deadline - began)
        seconds = time.monotonic() - began + earlier["seconds"] * bool(stage.study)
        outcomes[stage.name] = Outcome(status=status, seconds=seconds, output=output)
        write_text(state_file, json.dumps({"key": key, "outcomes": outcomes}))
        print(status + f"\n{output}" * (status == "failed"), flush=True)
        failed, ended = failed or status == "failed", status != "stopped"
        if stage.study and (manifest := work / "studies" / f"{stage.study}-{budget}.json").exists():
            copy_study(Manifest.read(manifest), work, out)
    write_text(out / "report.md", report(plan, outcomes, device, budget))
    verdict = (
        "Something failed" if failed else "All passed" if ended else "Out of time: run it again to go on"
    )
    print(f"{verdict}. See {out / 'report.md'}")
    return int(failed)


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
