"""Choosing a device and its numerics, with mock devices."""

import pytest
import torch

from ebmlab.runs.devices import computing, device_of, passed_on_mps
from ebmlab.runs.execute import execute


@pytest.fixture
def config(plan):
    return plan(base=["experiment=bounds"]).config | {"device": "auto"}


def pretend(monkeypatch, cuda=0, mps=0):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cuda))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cuda)
    monkeypatch.setattr(torch.mps, "device_count", lambda: mps)


def test_auto_takes_cuda_then_mps_where_it_has_passed_then_the_cpu(config, monkeypatch):
    def chosen(**devices):
        pretend(monkeypatch, **devices)
        return device_of(config).type

    assert (chosen(), chosen(mps=1), chosen(cuda=2, mps=1)) == ("cpu", "cpu", "cuda")
    (passed := passed_on_mps(config["data_dir"], config["experiment"]["_target_"])).parent.mkdir(parents=True)
    passed.touch()
    assert (chosen(), chosen(mps=1), chosen(cuda=2, mps=1)) == ("cpu", "mps", "cuda")


def flags():
    backends = torch.backends
    tf32 = backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32
    return torch.are_deterministic_algorithms_enabled(), backends.cudnn.benchmark, *tf32


@pytest.mark.parametrize(
    ("trainer", "training", "expected"),
    [
        ({}, True, (True, False, False, False)),
        ({"precision": "bf16-mixed"}, True, (False, True, True, True)),
        ({"precision": "bf16-mixed", "deterministic": True}, True, (True, False, True, True)),
        ({"precision": "bf16-mixed"}, False, (True, False, False, False)),
    ],
)
def test_cuda_is_exact_unless_the_precision_trades_that(config, monkeypatch, trainer, training, expected):
    pretend(monkeypatch, cuda=1)
    before = flags()
    with computing(config | {"trainer": trainer}, training):
        assert flags() == expected
    assert flags() == before


def test_a_run_that_began_on_the_cpu_goes_on_there(plan, hook, every_step_saved, monkeypatch):
    hook.actions[3] = lambda: 1 / 0
    execute(plan(hook.option, base=["experiment=bounds"]))
    # Another name for the CPU stands for a device that has since appeared.
    monkeypatch.setattr("ebmlab.runs.checks.device_of", lambda *_, **__: torch.device("cpu:0"))
    assert plan(hook.option, "seed=1", base=["experiment=bounds"]).config["device"] == "cpu:0"
    resumed = plan(hook.option, base=["experiment=bounds"])
    assert (resumed.config["device"], execute(resumed).status) == ("cpu", "finished")


@pytest.mark.parametrize(
    "words",
    [
        "train experiment=bounds",
        "reproduce figure2 hydra/launcher=basic",
    ],
)
@pytest.mark.slow
def test_the_first_line_names_the_device(command, words):
    assert "on cpu" in command(words, "budget=smoke logger=csv").err.splitlines()[0]
