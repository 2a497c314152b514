import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FRAMEWORK = ("experiments", "records", "reports", "runs", "studies", "tracking")


def imported_by(*modules):
    script = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    return set(
        subprocess.run(
            [sys.executable, "-c", script], capture_output=True, text=True, check=True
        ).stdout.split()
    )


def packages():
    return {".".join(path.parent.relative_to(ROOT / "src").parts) for path in ROOT.glob("src/**/__init__.py")}


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == packages() | {"ebmlab.configs"}


def test_the_library_imports_no_framework():
    library = [name for name in packages() if not set(name.split(".")) & set(FRAMEWORK)]
    assert not imported_by(*library) & {"hydra", "pytorch_lightning", "wandb"}


@pytest.mark.parametrize(
    ("module", "heavy"), [("cli", "numpy"), ("studies.reproduce", "torch"), ("reports.report", "torch")]
)
def test_the_parent_process_stays_light(module, heavy):
    assert heavy not in imported_by(f"ebmlab.{module}")
