"""Where and with what a run was made."""

import json
import os
import platform
import subprocess
from datetime import UTC, datetime
from importlib.metadata import distributions, version
from pathlib import Path

import torch

import ebmlab
from ebmlab.records import Provenance

PACKAGES = ("torch", "pytorch-lightning", "hydra-core", "numpy", "scikit-learn")


def observe(device: torch.device, backend: str) -> Provenance:
    commit, dirty = source_state()
    return Provenance(
        commit=commit,
        dirty=dirty,
        versions={"ebmlab": ebmlab.__version__, "python": platform.python_version()}
        | {name: version(name) for name in PACKAGES},
        hardware=hardware(device),
        device=str(device),
        threads=torch.get_num_threads(),
        backend=backend,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
    )


def source_state() -> tuple[str | None, bool | None]:
    """Our commit, and whether the checkout has changes. A copy installed from git has the first."""
    package = str(Path(ebmlab.__file__).parent)
    # A virtual environment may lie inside some other repository, which does not track our files.
    if not _output("git", "-C", package, "ls-files", "__init__.py"):
        installed = next(iter(distributions(name="ebmlab", path=[str(Path(package).parent)])), None)
        origin = json.loads((installed and installed.read_text("direct_url.json")) or "{}")
        return origin.get("vcs_info", {}).get("commit_id"), None
    changes = _output("git", "-C", package, "--no-optional-locks", "status", "--porcelain", "-uno")
    return _output("git", "-C", package, "rev-parse", "HEAD"), bool(changes)


def hardware(device: torch.device) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cpu = names[0] if names else _output("sysctl", "-n", "machdep.cpu.brand_string") or "CPU"
    gpu = f", {torch.cuda.get_device_name(device)}" if device.type == "cuda" else ""
    return f"{cpu} ({os.cpu_count()} cores, {platform.system()} {platform.machine()}){gpu}"


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return ""
