"""On the device, paired runs share their noise, and a resumed run repeats bit for bit."""

import signal
import subprocess
import sys

import pytest
import torch

from ebmlab.runs.execute import execute

pytestmark = pytest.mark.device
KILLED_AT_STEP_SIX = """
import os, signal
import hooks
from ebmlab import cli
from ebmlab.training import resume

resume.CHECKPOINT_SECONDS = 0
hooks.actions[6] = lambda: os.kill(os.getpid(), signal.SIGKILL)
cli.main()
"""


def test_a_crashed_run_ends_as_an_unbroken_one(
    plan, device, case, hook, every_step_saved, assert_same_result
):
    settings = [*case.settings.split(), f"device={device}", hook.option]
    whole, cut = (plan(*settings, f"runs_dir={name}", base=()) for name in ("whole", "cut"))
    execute(whole)
    hook.actions[hook.steps[-1] // 2] = lambda: 1 / 0
    assert [execute(cut).status for _ in range(2)] == ["failed", "finished"]
    assert_same_result(whole, cut)


def test_a_killed_process_goes_on_in_another(plan, device, hook, assert_same_result):
    settings = ["data=digits", "beta=1e-8", f"device={device}", hook.option]
    words = [sys.executable, "-c", KILLED_AT_STEP_SIX, "train", "budget=smoke", "logger=csv", *settings]
    assert subprocess.run([*words, "runs_dir=cut"]).returncode == -signal.SIGKILL
    whole, cut = (plan(*settings, f"runs_dir={name}") for name in ("whole", "cut"))
    execute(cut)
    assert hook.steps[0] == 6
    execute(whole)
    assert_same_result(whole, cut)


def test_a_beta_too_small_to_act_changes_no_bit(plan, device):
    runs = [plan(f"beta={beta}", f"device={device}") for beta in (0, 1e-30)]
    assert [execute(run).status for run in runs] == ["finished"] * 2
    torch.testing.assert_close(
        *(torch.load(run.folder.model, "cpu")["energy"] for run in runs), rtol=0, atol=0
    )
