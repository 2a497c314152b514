"""Run the native sampler's tests on a build with the address and undefined-behaviour sanitizers.

It needs GCC on Linux. Two planted faults come first, to show that each sanitizer is watching.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FLAGS = ["-O1", "-g", "-shared", "-fPIC", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
TESTS = ["tests/sampling/test_native.py", "tests/sampling/test_langevin.py"]
# Wrong sizes given to the real kernel: (extra rows, bytes by which the rows are shifted).
FAULTS = {"heap-buffer-overflow": (1, 0), "misaligned address": (-1, 1)}


def build_and_rerun() -> int:
    sources = sorted((ROOT / "src/ebmlab/sampling/native/csrc").glob("*.c"))
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")  # the second lets torch's exceptions through the first
    ]
    # Python and torch keep memory until they exit, which would count as leaks.
    environment = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["gcc", *FLAGS, *sources, "-lm", "-o", f"{folder}/kernel.so"], check=True)
        return subprocess.call([sys.executable, __file__, f"{folder}/kernel.so"], env=environment, cwd=ROOT)


def report_of(extra_rows: int, shift: int) -> str:
    """What a child process prints when it runs the kernel with this fault."""
    import torch

    from ebmlab.energies import MlpEnergy
    from ebmlab.sampling import Langevin
    from ebmlab.sampling.native import library

    with tempfile.TemporaryFile("w+") as errors:
        if child := os.fork():
            os.waitpid(child, 0)
            errors.seek(0)
            return errors.read()
        try:
            os.dup2(errors.fileno(), 2)
            job = library.Job
            library.Job = lambda chain, x, rows: job(chain, x + shift, rows + extra_rows)
            Langevin(1, 1, 0, backend="native")(MlpEnergy(width=4), torch.zeros(16, 2))
        finally:
            os._exit(0)


def check(built: str) -> int:
    import pytest

    from ebmlab.sampling.native import library

    sanitized = ctypes.CDLL(built)
    library.load = lambda: sanitized
    for symptom, fault in FAULTS.items():
        if symptom not in report_of(*fault):
            sys.exit(f"A planted fault went unseen: {symptom}")
        print(f"Planted and caught: {symptom}")
    return pytest.main(["-q", "--capture=sys", *TESTS])


if __name__ == "__main__":
    sys.exit(check(sys.argv[1]) if sys.argv[1:] else build_and_rerun())
