"""Every shell command in the manual, at the smoke budget and on the CPU."""

import csv
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from ebmlab import cli
from ebmlab.errors import MissingDataError
from ebmlab.launch.hydra_launcher import HydraLauncher
from ebmlab.runs.config import search_path
from ebmlab.store.manifests import Manifest

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "results/README.md"]
DATA = os.environ.get("EBMLAB_DATA")
TAGS = "experiment=multilabel data=file data.path=tags.csv data.labels=5"
BIRDS = "experiment=continual energy=quadratic data=file data.path=birds/ experiment.tasks=4"
NOT_RUN = {
    r"^make reproduce-backbones": "it takes an hour at any budget; tests/continual covers its model",
    r"^make (test|lint)|^\.ci/run": "CI runs it itself",
    r"^make check-gpu": "tests/test_check_gpu.py covers it, and the slow tests its stages",
    r"^(source|pip) ": "it only sets up",
    r"^make bench": "it only measures time, and needs a quiet machine",
    r"^make results": "tests/reports/test_publishing.py covers it",
    r"^ebmlab reproduce mine ": "test_readme.py covers it, with the files that it needs",
    r"^\.venv/bin/python scripts/": "a contributor's script",
    r"^wandb |^ebmlab dashboard": "it needs a wandb account",
    r"extractor=(inception|facebook/|mine)": "it needs weights; tests/metrics covers the extractor",
}


def documented():
    """But for the tutorial's, which test_wheel.py runs in an installed copy."""
    text = "".join(page.read_text("utf-8") for page in sorted(PAGES) if page.name != "tutorial.md")
    lines = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", "").splitlines()
    return list(dict.fromkeys(" ".join(line.partition(" # ")[0].split()) for line in lines if line))


def at_smoke(line, runs):
    """The words after `ebmlab`. What make would run comes from the Makefile itself."""
    if line.startswith("make "):
        done = [f"--old-file=.venv/{name}" for name in (".installed", ".extra-control", ".extra-hub")]
        asked = [*shlex.split(line), "--dry-run", "--no-print-directory", *done]
        line = subprocess.check_output(asked, cwd=ROOT, text=True, env={"PATH": os.environ["PATH"]})
    words = shlex.split(line.partition("ebmlab ")[2])
    words = [runs if "*" in word else word.replace("RUN", runs) for word in words if word != "device=cuda"]
    if words[0] not in ("train", "reproduce", "fetch", "plan"):
        return words
    words = [word for word in words if not word.startswith("budget=")] + ["budget=smoke"]
    if slurm := [word for word in words if "submitit" in word or word.startswith("hydra.launcher.")]:
        with search_path(None):  # its settings are checked here; scripts/check_slurm.py submits jobs
            assert HydraLauncher(slurm).kind == "SlurmLauncher"
    words = [word for word in words if word not in slurm]
    # Workers and wandb would take most of the time, so only Table 1 has them.
    return (
        words
        if "table1" in words or words[0] != "reproduce"
        else [*words, "hydra/launcher=basic", "logger=csv"]
    )


@pytest.fixture(scope="module")
def runs_dir(tmp_path_factory):
    """Shared, as a user's is: a command finds the runs of those before it."""
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def passed():
    """Several lines come to the same command at this budget."""
    return []


@pytest.fixture
def skip_without_data(monkeypatch):
    def dispatch(*arguments, original=cli._dispatch):
        try:
            return original(*arguments)
        except MissingDataError as error:
            if DATA:
                raise
            pytest.skip(f"real data: {error}"[:100])

    monkeypatch.setattr(cli, "_dispatch", dispatch)
    if DATA:
        monkeypatch.setenv("EBMLAB_DATA", DATA)


@pytest.mark.manual
@pytest.mark.parametrize("line", documented())
def test_the_command_works(line, command, own_files, skip_without_data, runs_dir, passed, monkeypatch):
    for pattern, reason in NOT_RUN.items():
        if re.search(pattern, line):
            pytest.skip(reason)
    if "backbone=" in line:
        pytest.importorskip("timm", reason="needs the hub extra")
        monkeypatch.setenv("EBMLAB_OFFLINE", "0")
    if re.match(r"ebmlab (report|list|clean|sample|evaluate|predict)|.*=RUN", line):
        needs = {
            "multilabel": TAGS,
            "more_birds": BIRDS,
            "RUN --": "recipe=stable",
            "classes_": "experiment=classes",
            "js_distance": "experiment=toy",
        }
        earlier = [settings for words, settings in needs.items() if words in line]
        assert command("train budget=smoke logger=csv", *earlier).code == 0
        shutil.copytree("runs", "laptop/runs")
    else:
        (own_files / "runs").symlink_to(runs_dir)
    words = at_smoke(line, str(next(Path("runs").glob("[cm]*_seed*"), "")))
    if words in passed:
        return
    result = command(*words)
    assert result.code == 0, result.err
    if words[0] == "reproduce":
        with Path(f"runs/reports/{words[1]}.csv").open(encoding="utf-8") as file:
            cells = list(csv.DictReader(file))
        # Without real data, the columns that need it have no runs. Most of the others must have a result.
        manifest = Manifest.read(Path(f"runs/studies/{words[1]}-smoke.json"))
        expected = len(cells) if DATA else sum(bool(cell.runs) for cell in manifest.cells)
        assert sum(cell["n"] != "0" for cell in cells) > expected / 2
    passed.append(words)
