import csv
import json
import shutil
import signal
import subprocess
import sys
import time

import pytest

TABLE1 = "reproduce table1 budget=smoke logger=csv"
FRAGILE = """
    import os, time
    from ebmlab.losses import ContrastiveDivergence

    def wait_for(name):
        for _ in range(2000):
            if not os.path.exists(name):
                time.sleep(0.05)

    class Loss:
        def __init__(self, alpha: float, fate: str):
            self.loss, self.fate = ContrastiveDivergence(alpha), fate

        def __call__(self, real, sampled):
            if len(real) > 2:  # past the dry run
                getattr(self, self.fate)()
            return self.loss(real, sampled)

        def raises(self):
            raise RuntimeError("broken on purpose")

        def killed(self):
            wait_for("steps")
            os.mkdir("died")
            os.kill(os.getpid(), 9)

        def bystander(self):  # is in its first step when the other one dies
            first = not os.path.exists("steps")
            with open("steps", "a") as steps:
                print(os.getpid(), file=steps)
            wait_for("died")
            time.sleep(first)
"""
OWN_STUDY = """
title: My study
base: [data=digits]
seeds: {smoke: 1}
rows:
  - {name: killed, overrides: [loss._target_=mine.Loss, +loss.fate=killed]}
  - {name: plain, overrides: [loss._target_=mine.Loss, +loss.fate=bystander]}
  - {name: raises, overrides: [loss._target_=mine.Loss, +loss.fate=raises]}
  - {name: wild, overrides: [experiment.learning_rate=1000]}
columns:
  - {name: FID, metric: fid_digits}
  - {name: absent, metric: fid_digits, optional: true, overrides: [data=mnist, data.stand_in=false]}
claims:
  - {row: wild, baseline: plain, column: FID, by: 1}
"""


def read_csv(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_table1_goes_on_after_an_interruption_and_then_trains_nothing(command, workspace):
    with subprocess.Popen([sys.executable, "-m", "ebmlab", *TABLE1.split()]) as process:
        while process.poll() is None and not list(workspace.glob("runs/*/model.pt")):
            time.sleep(0.02)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 130
    early = {path: path.stat().st_mtime_ns for path in workspace.glob("runs/*/model.pt")}
    assert 0 < len(early) < 10

    result = command(TABLE1)
    assert result.code == 0
    assert all(path.stat().st_mtime_ns == written for path, written in early.items())
    title = "(budget=smoke, on scikit-learn digits in place of MNIST)"
    for expected in (title, "FID (digits)", "Placebo", "No verdict", "The effect is"):
        assert expected in " ".join(result.out.split())
    assert "0.01085" not in result.out
    assert "finished: Placebo, seed 1 (mnist_smoke_beta0_seed1_" in result.err
    assert max(len(line) for line in result.out.splitlines()) <= 100
    page = (workspace / "runs/reports/index.html").read_text("utf-8")
    assert all(expected in page for expected in ("0.01085 ± 0.00037", "ln 2", "sampler.steps=4 (60)"))
    records = [json.loads(path.read_text()) for path in workspace.glob("runs/*/record.json")]
    assert [record["data"]["name"] for record in records] == ["scikit-learn digits"] * 10
    plain = (r for r in records if r["config"]["beta"] == 0 and not r["config"]["experiment"].get("placebo"))
    baseline = [record["metrics"]["fid_digits"] for record in plain]
    reports = workspace / "runs/reports"
    assert float(read_csv(reports / "table1.csv")[0]["mean"]) == pytest.approx(sum(baseline) / 2)
    assert len(read_csv(reports / "table1-seeds.csv")) == 10
    figures = [f"table1-{name}.{kind}" for name in ("samples", "chains", "curves") for kind in ("png", "pdf")]
    assert all((reports / name).stat().st_size > 5000 for name in figures)

    again = command(TABLE1)
    assert "10 done, 0 to do" in again.err
    assert again.out == result.out

    shutil.move(workspace / "runs", workspace / "moved")
    assert command("report moved").out.replace("moved/", "runs/") == result.out


@pytest.mark.slow
def test_a_users_study_shows_failed_diverged_and_missing_cells(command, workspace, user_module):
    user_module(FRAGILE)
    (workspace / "conf/study").mkdir(parents=True)
    (workspace / "conf/study/own.yaml").write_text(OWN_STUDY)
    result = command("reproduce own budget=smoke logger=csv --config-dir conf --jobs 2")
    assert result.code == 1
    cells = {
        row["row"]: row for row in read_csv(workspace / "runs/reports/own.csv") if row["column"] == "FID"
    }
    counts = {name: (cell["n"], cell["diverged"], cell["failed"]) for name, cell in cells.items()}
    failed = ("0", "0", "1")
    assert counts == {"killed": failed, "raises": failed, "wild": ("0", "1", "0"), "plain": ("1", "0", "0")}
    steps = (workspace / "steps").read_text().split()
    assert (len(steps), len(set(steps))) == (12, 2)  # in two processes, and none of them twice
    for expected in ("broken on purpose", "was killed", "wild diverged in 1 of 1", "no data", "MNIST needs"):
        assert expected in (workspace / "runs/reports/own.md").read_text("utf-8")
    assert all(expected in result.out for expected in ("1 of 1 failed", "1 of 1 diverged", "MNIST needs"))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("reproduce table9", "Choose one of:"),
        (f"{TABLE1} beta=1", "would be ignored"),
        (f"{TABLE1} seed=1", "study.seeds.smoke=N"),
        (f"{TABLE1} loss.alpha=0,1", "is a sweep"),
        (f"{TABLE1} bta=1", "unknown key"),
        (f"{TABLE1} +study.colums=1", "study.colums: unknown key"),
        (f"{TABLE1} study.claims.0.row=x", "there is no row 'x'"),
        (f"{TABLE1} study.placebo=x", "there is no row 'x'"),
        (f"{TABLE1} study.seeds.smoke=many", "study.seeds.smoke"),
        (f"{TABLE1} study.max_seeds=9", "would be ignored"),
        (f"{TABLE1} study.planned.quik=3", "names no budget"),
        (f"{TABLE1} study.seeds.smoke=auto study.max_seeds=1", "begins with 2 seeds"),
        ("reproduce bounds study.seeds.quick=auto", "has none"),
        (f"{TABLE1} study.claims.0.column=NLL hydra/launcher=basic", "better: higher"),
        (f"{TABLE1} budget=paper hydra/launcher=basic", "MNIST needs"),
        (f"{TABLE1} --jobs 0", "must be positive"),
        (f"{TABLE1} hydra/launcher=nope", "Available options in 'hydra/launcher'"),
        (f"{TABLE1} hydra.launcher.partition=gpu", "hydra.launcher.partition"),
        (f"{TABLE1} hydra/launcher=basic --jobs 2", "would be ignored"),
        ("report nowhere", "holds no study"),
    ],
)
def test_bad_input_stops_a_study_before_any_folder_exists(command, workspace, words, cause):
    result = command(words)
    assert result.code == 2
    assert cause in result.err.splitlines()[-1]
    assert not list(workspace.iterdir())
