"""Run the native sampler's tests on a build with the address and undefined-behaviour sanitizers.

It needs GCC on Linux. The script compiles the kernel, and then runs itself again with the sanitizers'
runtime preloaded. Before the tests, it causes two deliberate faults to check that both sanitizers work.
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
# Each key is what a sanitizer must report when the kernel's arguments are corrupted in this way.
FAULTS = {
    "heap-buffer-overflow": {"extra_rows": 1, "byte_shift": 0},
    "misaligned address": {"extra_rows": -1, "byte_shift": 1},
}


def build_and_rerun() -> int:
    """Compile the sanitized kernel, run this script on it in a new process, and return the exit code."""
    sources = sorted((ROOT / "src/ebmlab/sampling/native/csrc").glob("*.c"))
    # libasan must load first. It needs libstdc++ at start-up too, or torch's C++ exceptions would crash it.
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    # Python and torch keep memory until they exit, which would count as leaks.
    environment = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["gcc", *FLAGS, *sources, "-lm", "-o", f"{folder}/kernel.so"], check=True)
        return subprocess.call([sys.executable, __file__, f"{folder}/kernel.so"], env=environment, cwd=ROOT)


def sanitizer_report(extra_rows: int, byte_shift: int) -> str:
    """Run the kernel in a child process with a wrong row count or address, and return its error output."""
    import torch

    from ebmlab.energies import MlpEnergy
    from ebmlab.sampling import Langevin
    from ebmlab.sampling.native import library

    with tempfile.TemporaryFile("w+") as errors:
        child = os.fork()
        if child != 0:
            os.waitpid(child, 0)
            errors.seek(0)
            return errors.read()
        try:
            os.dup2(errors.fileno(), sys.stderr.fileno())
            real_job = library.Job
            library.Job = lambda chain, x, rows: real_job(chain, x + byte_shift, rows + extra_rows)
            Langevin(1, 1, 0, backend="native")(MlpEnergy(width=4), torch.zeros(16, 2))
        finally:
            os._exit(0)


def run_tests(built: str) -> int:
    """Check the sanitizers, and then run the tests with the library at `built` in place of the kernel."""
    import pytest

    from ebmlab.sampling.native import library

    sanitized = ctypes.CDLL(built)
    library.load = lambda: sanitized
    for symptom, fault in FAULTS.items():
        if symptom not in sanitizer_report(**fault):
            sys.exit(f"The sanitizers missed a deliberate fault, so they are not working: {symptom}")
        print(f"The sanitizers caught a deliberate fault: {symptom}")
    return pytest.main(["-q", "--capture=sys", *TESTS])


if __name__ == "__main__":
    if len(sys.argv) > 1:
        sys.exit(run_tests(sys.argv[1]))
    sys.exit(build_and_rerun())
