"""The built package, as someone without the checkout gets it."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def build_wheel(folder, **environment):
    """From a clean copy, as a stale build folder would ship deleted files."""
    source = folder / "source"
    for name in ("src", "configs"):
        shutil.copytree(
            ROOT / name, source / name, ignore=shutil.ignore_patterns("*.so", "*.egg-info", "__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    script = f"from setuptools import build_meta; build_meta.build_wheel({str(folder)!r})"
    subprocess.run([sys.executable, "-c", script], cwd=source, env=os.environ | environment, check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


@pytest.mark.parametrize("compiler", [True, False])
def test_the_wheel_trains_from_an_empty_folder_with_or_without_a_compiler(workspace, compiler):
    if compiler and not shutil.which("cc"):
        pytest.skip("no compiler")
    site = build_wheel(workspace, **{} if compiler else {"CC": "false"})
    # The checkout's editable install would otherwise supply whatever the wheel lacks.
    script = (
        "import sys; sys.meta_path[:] = [f for f in sys.meta_path if '__editable__' not in repr(f)]; "
        f"sys.path.insert(0, {str(site)!r}); from ebmlab.cli import main; sys.exit(main())"
    )
    words = ["train", "budget=smoke", "logger=csv"]
    result = subprocess.run(
        [sys.executable, "-c", script, *words], capture_output=True, text=True, check=True
    )
    record = next(workspace.glob("runs/*/record.json")).read_text()
    assert ('"backend": "native' in record) == compiler
    assert result.stderr.count("without its native sampler") == (not compiler)
    assert '"commit": null' in record
