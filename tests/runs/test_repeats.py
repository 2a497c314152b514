"""A repeated command skips its checks only while nothing that they depend on has changed."""

import json
import math
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import ebmlab
from ebmlab.files import stamps
from ebmlab.files.arrays import file_digest
from ebmlab.files.hub import model_folder
from ebmlab.files.watching import watching_inputs
from ebmlab.runs.checks import Checker

SETTINGS = "experiment=multilabel data=file data.path=tags.csv data.labels=2 energy=constant"
TRAIN = f"train {SETTINGS} budget=smoke logger=csv -cd conf"
STUDY = "reproduce mine budget=smoke logger=csv hydra/launcher=basic -cd conf"
BOUNDS = "train experiment=bounds budget=smoke logger=csv"


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def edit(name, old, new):
    """Edit a file in place, and put its time of modification back."""
    before, text = Path(name).stat(), Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))
    os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))


def folders():
    return sorted(path.parent for path in Path("runs").glob("*/record.json"))


@pytest.fixture
def ask(command, monkeypatch):
    """Run a command, and tell whether it `checked` its runs and whether it `worked` on any."""
    monkeypatch.setattr(stamps, "SETTLING_SECONDS", 0)
    rows = [f"{x:.3f},{y:.3f},{x > 0.5:d},{y > 0.5:d}" for x, y in np.random.default_rng(0).random((40, 2))]
    write("tags.csv", "\n".join(["x,y,big,tall", "0.111,0.222,0,0", *rows]))
    write("conf/recipe/mine.yaml", "# @package _global_\ntag: one")
    write(
        "conf/study/mine.yaml",
        f"title: Mine\nbase: [{SETTINGS.replace(' ', ', ')}]\nseeds: {{smoke: 1}}\n"
        "rows: [{name: A}, {name: B, overrides: [recipe=mine]}]\ncolumns: [{name: C}]",
    )
    checked = []
    check = Checker.check
    monkeypatch.setattr(Checker, "check", lambda self, config: checked.append(config) or check(self, config))

    def run(*words):
        checked.clear()
        result = command(*words)
        result.checked, result.worked = bool(checked), "finished: " in result.err
        return result

    return run


@pytest.fixture
def settle(ask):
    """Run a command to its end, and make sure that repeating it takes the shortcut."""

    def run(*words):
        first, second = ask(*words), ask(*words)
        assert (first.code, first.checked, first.worked) == (0, True, True)
        assert (second.code, second.checked, second.worked) == (0, False, False)
        return first, second

    return run


def test_a_repeated_run_says_what_a_checked_one_says(ask, settle):
    _, repeated = settle(TRAIN)
    write("notes.txt", "An unrelated file changes nothing.")
    assert ask(TRAIN, "seed=1").worked
    assert not ask(TRAIN).checked
    shutil.rmtree("runs/cache")
    checked = ask(TRAIN)
    assert checked.checked
    assert checked.err == repeated.err


def test_a_repeated_study_or_sweep_prints_the_same_tables(settle):
    for words in (STUDY, f"{TRAIN} -m tag=a,b"):
        first, second = settle(words)
        assert first.out == second.out != ""
        assert "2 runs: 2 done, 0 to do" in second.err


@pytest.mark.parametrize("words", [f"{TRAIN} recipe=mine", STUDY], ids=["run", "study"])
def test_each_change_is_noticed(ask, settle, words):
    settle(words)
    changes = [
        lambda: edit("conf/recipe/mine.yaml", "one", "two"),
        lambda: edit("tags.csv", "0.111", "0.999"),
        lambda: edit("tags.csv", "x,y", "u,v"),
        lambda: [shutil.rmtree(folder) for folder in folders()],
        lambda: [edit(folder / "record.json", '"finished"', '"running"') for folder in folders()],
        lambda: [edit(folder / "record.json", '/base.py": "', '/base.py": "0+') for folder in folders()],
    ]
    for change in changes:
        change()
        settle(words)
    settle(words, "experiment.batch_size=7")
    settle(words, "evaluation.folds=2")

    for folder in folders():
        write(folder / "record.json", "{")
    assert "is damaged" in ask(words).err
    Path("tags.csv").unlink()
    assert ask(words).code == 2


def test_a_link_that_points_to_another_file_is_noticed(settle):
    Path("tags.csv").rename("a.csv")
    write("b.csv", Path("a.csv").read_text().replace("0.111", "0.999"))
    for name in ("a.csv", "b.csv"):
        Path("tags.csv").unlink(missing_ok=True)
        Path("tags.csv").symlink_to(name)
        settle(TRAIN)


def test_a_change_of_our_files_or_of_a_library_brings_a_check(ask, settle, workspace, monkeypatch):
    write("package/energies.py", "width = 1")
    write("site/timm-1.0.dist-info/METADATA", "Name: timm\nVersion: 1.0")
    monkeypatch.setattr(ebmlab, "__file__", str(workspace / "package/__init__.py"))
    sys.path.append(str(workspace / "site"))
    # This process began before those files were written, so it may run other code than theirs.
    assert [ask(TRAIN, "seed=1").checked for _ in range(2)] == [True, True]
    monkeypatch.setattr(ebmlab, "_IMPORTED_AT", math.inf)
    settle(TRAIN)
    for change in (
        lambda: edit("package/energies.py", "1", "2"),
        lambda: write("package/csrc/kernel.c", ""),
        lambda: Path("site/timm-1.0.dist-info").rename("site/timm-1.1.dist-info"),
        lambda: write("site/mujoco-3.0.dist-info/METADATA", "Name: mujoco\nVersion: 3.0"),
        lambda: monkeypatch.setenv("HF_HOME", "elsewhere"),
        lambda: [write(path, "{") for path in Path("runs/cache/checks").glob("*")],
    ):
        change()
        assert [ask(TRAIN).checked, ask(TRAIN).checked] == [True, False]


def test_a_run_with_a_users_code_is_always_checked(ask, user_module):
    source = """
        from ebmlab.learners import ConstantBaseline

        class Mine(ConstantBaseline):
            version = {}
    """
    outcomes = []
    for version in (1, 1, 2):
        user_module(source.format(version))
        result = ask(TRAIN, "energy._target_=mine.Mine")
        outcomes.append((result.checked, result.worked))
    assert outcomes == [(True, True), (True, False), (True, True)]


def test_adopting_other_codes_runs_is_always_checked(ask):
    assert [ask(TRAIN, "reuse=any_code").checked for _ in range(2)] == [True, True]


def test_a_study_that_reads_the_environment_is_always_checked(ask, monkeypatch):
    edit("conf/recipe/mine.yaml", "one", "${oc.env:MY_TAG}")
    for tag in ("a", "b"):
        monkeypatch.setenv("MY_TAG", tag)
        assert ask(STUDY).worked


def test_a_study_becomes_the_latest_again_after_a_trial_or_a_deletion(ask, settle):
    settle(STUDY)
    manifest = Path("runs/studies/mine-smoke.json")
    for change in (lambda: ask(STUDY, "study.title=Trial"), manifest.unlink):
        change()
        assert ask(STUDY).checked
        assert json.loads(manifest.read_text())["study"]["title"] == "Mine"


def test_the_pilot_and_the_starting_weights_are_inputs(ask, settle):
    settle(BOUNDS, "gradient_ratio=0.1")
    (pilot,) = [path for path in folders() if '"pilot": true' in (path / "record.json").read_text()]
    (start,) = set(folders()) - {pilot}
    settle(BOUNDS, f"init_from={start}")
    shutil.copy(pilot / "model.pt", start / "model.pt")
    assert ask(BOUNDS, f"init_from={start}").worked
    shutil.rmtree(pilot)
    assert ask(BOUNDS, "gradient_ratio=0.1").worked


def test_data_that_arrives_replaces_its_stand_in(ask, settle):
    Path("data/MNIST/raw").mkdir(parents=True)
    words = "train experiment=mnist budget=smoke logger=csv data_dir=data"
    assert "in place of MNIST" in settle(words)[1].err
    write("data/MNIST/raw/train-images-idx3-ubyte", "cut short")
    assert "is corrupt" in ask(words).err


def test_inputs_include_listed_folders_cached_hashes_and_a_models_weights(workspace):
    write("model/config.json", '{"architecture": "any"}')
    write("model/model.safetensors", "weights")
    write("images/a.png", "")
    file_digest(Path("images/a.png"))
    seen = []
    with watching_inputs(seen.append):
        model_folder("model", "backbone")
        list(Path("images").iterdir())
        file_digest(Path("images/a.png"))
        write("log.txt", "")
    assert {workspace / name for name in ("model/model.safetensors", "images", "images/a.png")} <= set(seen)
    assert workspace / "log.txt" not in seen


def test_a_new_file_or_a_pipe_has_no_lasting_stamp(workspace, monkeypatch):
    write("new.csv", "")
    os.mkfifo("pipe")
    assert stamps.stamp("new.csv") != stamps.stamp("new.csv")
    later = time.time() + stamps.SETTLING_SECONDS
    monkeypatch.setattr(time, "time", lambda: later)
    assert stamps.stamp("new.csv") == stamps.stamp("new.csv")
    assert stamps.stamp("pipe") != stamps.stamp("pipe")


@pytest.mark.slow
def test_quick_commands_do_not_import_lightning(ask):
    script = (
        "import sys; from ebmlab.cli import main; from ebmlab.files import stamps; "
        "stamps.SETTLING_SECONDS = 0; code = main(sys.argv[1:]); "
        "print(code, 'torch' in sys.modules, 'pytorch_lightning' in sys.modules)"
    )

    def last_line(words):
        output = subprocess.run(
            [sys.executable, "-c", script, *words.split()], capture_output=True, text=True
        )
        return output.stdout.splitlines()[-1]

    train = TRAIN.replace("constant", "pairwise")
    assert last_line(train) == "0 True True"
    assert last_line(train) == "0 False False"
    assert last_line(f"predict {folders()[0]} tags.csv") == "0 True False"
    edit("tags.csv", "0.111,", "")
    assert last_line(train) == "2 True False"
