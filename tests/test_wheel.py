"""The built package, as someone without the checkout gets it, and the tutorial that they follow."""

import csv
import json
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
pytestmark = pytest.mark.slow
BORROWING = ("--no-deps", "--no-index", "--no-cache-dir", "--no-build-isolation")


def run(*words, **options):
    result = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def install(wheel, folder):
    """Into a virtual environment that borrows our dependencies, but not our editable install."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    run(folder / "bin/python", *PIP[1:], "install", *BORROWING, "--ignore-installed", wheel)
    return folder


def as_user(environment, folder, line):
    """Run a shell line in `folder`, with an empty home and none of our variables."""
    (home := folder.with_name("home")).mkdir(exist_ok=True)
    folder.mkdir(exist_ok=True)
    variables = {"HOME": home, "PATH": f"{environment}/bin:{os.defpath}", "EBMLAB_OFFLINE": "1"}
    return run(line, shell=True, cwd=folder, env=variables)


def records(folder):
    return {path.parent.name: json.loads(path.read_text()) for path in folder.glob("runs/*/record.json")}


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    """Every build starts from this, so a file that it lacks fails them. A stale egg-info would hide that."""
    folder = tmp_path_factory.mktemp("sdist")
    for name in ("src", "configs"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "*.egg-info"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    run(sys.executable, "-c", "from setuptools import build_meta; build_meta.build_sdist('dist')", cwd=folder)
    return next(folder.glob("dist/*.tar.gz"))


@pytest.fixture(scope="module")
def installed(sdist, tmp_path_factory):
    """From a git URL to a wheel to an environment: the two halves of `pip install git+...`."""
    if not (shutil.which("git") and shutil.which("cc")):
        pytest.skip("needs git and a compiler")
    folder = tmp_path_factory.mktemp("installed")
    run("tar", "-xf", sdist, cwd=folder)
    source = folder / sdist.name.removesuffix(".tar.gz")
    shutil.copy(ROOT / ".gitignore", source)
    git = "git init -q && git add . && git -c user.name=Test -c user.email=test@localhost commit -qm Source"
    run(git, shell=True, cwd=source, env={"PATH": os.environ["PATH"]})
    run(*PIP, "wheel", *BORROWING, f"git+{source.as_uri()}", cwd=folder)
    return install(next(folder.glob("*.whl")), folder / "venv")


def test_every_file_is_installed(installed):
    def files(folder):
        """But for what is built."""
        paths = (path.relative_to(folder) for path in folder.rglob("[!.]*.*"))
        return {path for path in paths if path.suffix not in (".so", ".pyc")}

    (package,) = installed.glob("lib/*/site-packages/ebmlab")
    assert files(package) == files(ROOT / "src/ebmlab") | {"configs" / p for p in files(ROOT / "configs")}
    assert len(list(package.rglob("*.so"))) == 3  # a failed build of any would be silent


def test_table1_runs_in_an_empty_folder_with_the_native_kernel(installed, tmp_path):
    result = as_user(installed, tmp_path / "work", "ebmlab reproduce table1 budget=smoke")
    assert "β = 1e-13" in result.stdout
    assert "wandb failed" not in result.stderr
    facts = [record["provenance"] for record in records(tmp_path / "work").values()]
    assert [(fact["backend"][:6], fact["commit"]) for fact in facts] == [("native", None)] * 10


def test_without_a_compiler_or_wandb_it_trains_in_torch_and_says_so(sdist, tmp_path):
    run(*PIP, "wheel", *BORROWING, sdist, cwd=tmp_path, env=os.environ | {"CC": "false"})
    environment = install(next(tmp_path.glob("*.whl")), tmp_path / "venv")
    (next(environment.glob("lib/*/site-packages")) / "wandb.py").write_text("raise ImportError")
    result = as_user(environment, tmp_path / "work", "ebmlab train budget=smoke logger=csv")
    (record,) = records(tmp_path / "work").values()
    assert (record["status"], record["provenance"]["backend"]) == ("finished", "torch")
    assert result.stderr.count("without its native sampler") == 1
    assert "wandb" not in result.stderr


WORKBENCH = """
import numpy as np
import ebmlab
from ebmlab.cli import main

x = np.random.default_rng(0).normal(size=(80, 3))
np.savetxt("tags.csv", np.c_[x, x[:, 0] > 0], "%g", ",", header="u,v,w,on", comments="")
np.save("odd.npy", np.random.default_rng(0).integers(256, size=(4, 9, 9), dtype="u1"))
tags = "train budget=smoke logger=csv experiment=multilabel data=file data.path=tags.csv data.labels=1"
assert main(tags.split()) == 0
(run,) = ebmlab.runs_table()["folder"]
for line in (
    f"predict {run} tags.csv -o out.csv",
    f"{tags} init_from={run} seed=1",
    f"{tags} -m hydra/sweeper=optuna beta=tag(log,interval(1e-12,1e-4)) hydra.sweeper.n_trials=2",
    "train budget=smoke logger=csv energy=resnet energy.width=4 evaluation.ood=odd.npy",
    "list energy=resnet",
    "clean",
):
    assert main(line.split()) == 0, line
assert (np.loadtxt("out.csv", skiprows=1) == ebmlab.load(run).predict("tags.csv")[:, 0]).all()
"""


def test_a_trained_model_is_used_tuned_and_found_again(installed, tmp_path):
    pytest.importorskip("optuna", reason="needs the tune extra")
    (tmp_path / "jobs.py").write_text(WORKBENCH)
    result = as_user(installed, tmp_path / "work", "python ../jobs.py")
    found = records(tmp_path / "work").values()
    assert [record["status"] for record in found] == ["finished"] * 5
    assert sum("auroc_odd" in record["metrics"] for record in found) == 1
    assert "glyph" not in result.stdout + result.stderr


OWN_FILES = """
import numpy as np
import pandas as pd
from PIL import Image
from pathlib import Path
import ebmlab
from ebmlab.cli import main

random = np.random.default_rng(0)
homes = pd.DataFrame({"size": random.uniform(40, 160, 200), "town": random.choice(["Ayr", "Ely"], 200)})
homes["price"] = 3 * homes["size"] + random.normal(size=200)
homes.to_csv("homes.csv", index=False)
for index in range(60):
    (folder := Path("birds", ["robin", "wren"][index % 2])).mkdir(parents=True, exist_ok=True)
    Image.fromarray(random.integers(256, size=(8, 8), dtype="u1")).save(folder / f"{index}.png")

def train_and_predict(name, path, *settings):
    words = [f"experiment={name}", "data=file", f"data.path={path}", "budget=smoke", "logger=csv", *settings]
    assert main(["train", *words]) == 0
    (run,) = Path("runs").glob(f"{name}_*")
    assert main(["predict", str(run), path, "-o", f"{name}.csv"]) == 0
    return run, ebmlab.load(run), pd.read_csv(f"{name}.csv")

_, model, written = train_and_predict("regression", "homes.csv", "data.target=price")
np.testing.assert_allclose(written["price"], model.predict(homes), rtol=1e-4)

run, model, written = train_and_predict("tabular", "homes.csv")
np.testing.assert_allclose(written["outlier_score"], -model.score_samples(homes), rtol=1e-4)
assert main(["sample", str(run), "evaluation.samples=30"]) == 0
assert pd.read_csv(run / "samples/rows.csv").shape == (30, 3)

run, model, written = train_and_predict("classes", "birds", "data.size=8")
assert list(written["class"]) == list(model.predict("birds"))
assert main(["sample", str(run), "--label", "wren", "-o", "wrens"]) == 0
assert set(np.load("wrens/samples.npz")["labels"]) == {"wren"}
"""


def test_regression_tables_and_classes_work_on_a_users_files(installed, tmp_path):
    (tmp_path / "jobs.py").write_text(OWN_FILES)
    as_user(installed, tmp_path / "work", "python ../jobs.py")
    assert [record["status"] for record in records(tmp_path / "work").values()] == ["finished"] * 3


def test_the_tutorial(installed, tmp_path):
    page, work = (ROOT / "docs/tutorial.md").read_text("utf-8"), tmp_path / "work"
    for name, text in re.findall(r"`([\w/.]+)`:\n\n```(?:python|yaml)\n(.*?)```", page, re.DOTALL):
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text(text, "utf-8")
    reproduce, listing = re.findall(r"```sh\n(.*)\n```", page)
    ((edited, old, new),) = re.findall(r"`([\w.]+)`:\n\n```diff\n-(.*)\n\+(.*)\n```", page)

    def models():
        return {path: path.stat().st_mtime_ns for path in work.glob("runs/*/model.pt")}

    def check_report(output, names):
        """Against the records of the runs `names`."""
        cnn, tiny = [], []
        for record in map(records(work).get, names):
            row = tiny if "TinyEnergy" in record["config"]["energy"]["_target_"] else cnn
            row.append(record["metrics"]["fid_digits"])
        means = {"Paper's CNN": sum(cnn) / 2, "Tiny": sum(tiny) / 2}
        cells = csv.DictReader((work / "runs/reports/tiny.csv").read_text("utf-8").splitlines())
        assert {cell["row"]: float(cell["mean"]) for cell in cells} == pytest.approx(means)
        effect = 100 * (1 - means["Tiny"] / means["Paper's CNN"])
        for text in (output, (work / "runs/reports/tiny.md").read_text("utf-8")):
            shown = re.search(r"(?:\bis|\|)\s+([+-]?[\d.]+)%\s+\\?[(\[]", text)[1]
            assert float(shown) == round(effect, len(shown.partition(".")[2]))
            assert "only shows that everything runs" in text

    first, before = as_user(installed, work, reproduce), models()
    assert len(before) == 4
    check_report(first.stdout, records(work))
    listed = " ".join(as_user(installed, work, listing).stdout.split())  # a list of options may wrap
    for expected in ("Your studies tiny", "tiny (yours)", "4 finished"):
        assert expected in listed

    assert as_user(installed, work, reproduce).stdout == first.stdout
    assert models() == before

    outdated = {name for name, record in records(work).items() if "hidden" in record["config"]["energy"]}
    (work / edited).write_text((work / edited).read_text().replace(old, new))
    last = as_user(installed, work, reproduce)
    assert (len(models()), before.items() <= models().items()) == (6, True)
    check_report(last.stdout, records(work).keys() - outdated)
