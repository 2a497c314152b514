"""Record where and with what a run was made: the commit, the libraries' versions and the hardware."""

import json
import os
import platform
import subprocess
from datetime import UTC, datetime
from importlib.metadata import distributions, version
from pathlib import Path

import torch

import ebmlab
from ebmlab.runs import code
from ebmlab.runs.devices import device_of, numerics
from ebmlab.runs.run import Run
from ebmlab.store.records import Provenance

PACKAGES = ("torch", "pytorch-lightning", "hydra-core", "numpy", "scikit-learn")


def provenance_of(run: Run) -> Provenance:
    """Describe this process, as it starts an attempt at the run."""
    device = device_of(run.config)
    commit, dirty = source_state()
    versions = {"ebmlab": ebmlab.__version__, "python": platform.python_version()}
    libraries = code.libraries_in(run.code | run.scoring_code)
    versions |= libraries | {name: version(name) for name in PACKAGES}
    return Provenance(
        commit=commit,
        dirty=dirty,
        versions=versions,
        hardware=hardware(device),
        device=str(device),
        threads=torch.get_num_threads(),
        numerics=numerics(run.config),
        backend=run.backend,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
    )


def source_state() -> tuple[str | None, bool | None]:
    """Return ebmlab's commit, and whether its checkout has changes. An installed copy may know neither."""
    package = str(Path(ebmlab.__file__).parent)
    # A virtual environment may lie inside some other repository, which does not track our files.
    if not _output("git", "-C", package, "ls-files", "__init__.py"):
        return _installed_commit(Path(package).parent), None
    changes = _output("git", "-C", package, "--no-optional-locks", "status", "--porcelain", "-uno")
    return _output("git", "-C", package, "rev-parse", "HEAD"), bool(changes)


def _installed_commit(site_packages: Path) -> str | None:
    """Return the commit that pip noted, if it installed ebmlab from a git address."""
    installed = next(iter(distributions(name="ebmlab", path=[str(site_packages)])), None)
    origin = installed.read_text("direct_url.json") if installed else None
    return json.loads(origin).get("vcs_info", {}).get("commit_id") if origin else None


def hardware(device: torch.device) -> str:
    """Name the processor, and the GPU if `device` is one."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cpu = names[0] if names else _output("sysctl", "-n", "machdep.cpu.brand_string") or "CPU"
    gpu = f", {torch.cuda.get_device_name(device)}" if device.type == "cuda" else ""
    return f"{cpu} ({os.cpu_count()} cores, {platform.system()} {platform.machine()}){gpu}"


def _output(*command: str) -> str:
    """Return what a command prints, or an empty string if it is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return ""
