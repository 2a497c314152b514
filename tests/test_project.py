import ast
import graphlib
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FRAMEWORK = (
    *("cli", "experiments", "inference", "launch", "reports", "runs"),
    *("scoring", "store", "studies", "tracking", "training"),
)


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


@pytest.mark.slow
def test_the_library_imports_no_framework():
    library = [name for name in packages() if not set(name.split(".")) & set(FRAMEWORK)]
    library += [
        f"ebmlab.{name}" for name in ("control", "diversity", "energies", "estimators", "losses", "unet")
    ]
    assert not imported_by(*library) & {"hydra", "pytorch_lightning", "wandb"}


def test_the_source_has_no_import_circle_and_no_mock():
    paths = {".".join(p.relative_to(ROOT / "src").with_suffix("").parts): p for p in ROOT.glob("src/**/*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    graph = {}
    for name, path in paths.items():
        nodes = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom)]
        wanted = {(node.module, f"{node.module}.{alias.name}") for node in nodes for alias in node.names}
        graph[name] = {whole if whole in paths else module for module, whole in wanted}
        assert not [module for module in graph[name] if module.startswith(("unittest", "hydra._"))]
    graph["ebmlab"] = set()  # it imports `verdict` when that is first asked for
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    ("module", "heavy"), [("cli", "numpy"), ("studies.reproduce", "torch"), ("reports.report", "torch")]
)
def test_the_parent_process_stays_light(module, heavy):
    assert heavy not in imported_by(f"ebmlab.{module}")
