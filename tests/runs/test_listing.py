import json
import subprocess
import sys

import pytest
from filelock import FileLock

from ebmlab.records import Provenance, Record, RunFolder

PROVENANCE = Provenance(
    commit=None, dirty=None, versions={}, hardware="", device="cpu", threads=1, backend="torch", started=""
)


def store(workspace, name, status, **fields):
    folder = RunFolder(workspace / "runs" / name)
    folder.write(
        Record(id=name, status=status, config={}, revision=1, data={}, provenance=PROVENANCE, **fields)
    )
    return folder


def states(output):
    lines = output.partition("Runs in ")[2].splitlines()[1:]
    return {name: " ".join([status, *detail]) for status, name, *detail in map(str.split, lines)}


def test_each_status_is_shown_and_nothing_is_touched(command, workspace):
    store(workspace, "done", "finished", metrics={"fid": 12.34567, "nll": 1})
    store(workspace, "wild", "diverged", message="the loss is nan")
    store(workspace, "broken", "failed", message="KeyError: [bold]x\nand more")
    store(workspace, "copied", "running")
    killed, live = (store(workspace, name, "running") for name in ("killed", "live"))
    for folder in (killed, live):
        folder.progress.write_text("0.42")
        (folder.path / "lock").touch()
    (store(workspace, "torn", "finished").path / "record.json").write_text('{"form')
    (store(workspace, "newer", "finished").path / "record.json").write_text(json.dumps({"format": 99}))
    (workspace / "runs/reports").mkdir()

    def files():
        return {path: path.stat().st_mtime_ns for path in workspace.rglob("*")}

    with FileLock(live.path / "lock"):
        before = files()
        result = command("list")
        assert files() == before
    shown = states(result.out)
    assert shown.pop("torn").startswith("damaged record.json is damaged")
    assert shown == {
        "done": "finished fid 12.35",
        "wild": "diverged the loss is nan",
        "broken": "failed KeyError: [bold]x and more",
        "copied": "interrupted",
        "killed": "interrupted",
        "live": "running 42%",
        "newer": "damaged record.json has format 99, which needs a newer ebmlab",
    }
    assert (result.code, "2 interrupted" in result.out) == (0, True)
    FileLock(killed.path / "lock").acquire(timeout=0)


def test_a_real_run_is_running_and_then_finished(command, plan, monkeypatch):
    from pytorch_lightning import Trainer

    from ebmlab.runs.execute import execute

    run, seen, fit = plan(), [], Trainer.fit
    monkeypatch.setattr(Trainer, "fit", lambda *a, **named: (seen.append(command("list")), fit(*a, **named)))
    score = execute(run).metrics[next(iter(run.metrics))]
    assert states(seen[0].out)[run.name].startswith("running")
    assert states(command("list").out) == {run.name: f"finished fid_digits {score:.4g}"}


def test_the_choices_are_those_that_hydra_finds(command, workspace):
    from ebmlab.runs.config import options, search_path
    from ebmlab.runs.listing import GROUPS

    for name in ("study/own.yaml", "study/table1.yaml", "study/notes.txt", "optimizer/mine.yaml"):
        (workspace / "conf" / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / "conf" / name).touch()
    choices, _, runs = command("list -cd conf").out.partition("\n\n")
    assert runs == "Runs in runs: none\n"
    assert choices.count("(yours)") == 2
    lines = choices.replace("(yours)", "").replace(",", "").replace("\n ", " ").splitlines()
    with search_path("conf"):
        found = {group: options(group) for group in GROUPS if options(group)}
    assert {group: sorted(names) for group, *names in map(str.split, lines)} == found
    assert "mine" in found["optimizer"]


@pytest.mark.parametrize("words", ["list file", "list -cd file", "list -cd nowhere"])
def test_what_is_not_a_folder_is_refused(command, workspace, words):
    (workspace / "file").touch()
    result = command(words)
    assert (result.code, "is not a folder" in result.err) == (2, True)


@pytest.mark.parametrize("word", ["--help", "list"])
def test_it_imports_nothing_slow(workspace, word):
    store(workspace, "done", "finished")
    words = [sys.executable, "-X", "importtime", "-m", "ebmlab", word]
    lines = subprocess.run(words, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "ebmlab.cli" in imported
    assert not imported & {"torch", "numpy", "hydra", "omegaconf", "wandb", "requests"}
