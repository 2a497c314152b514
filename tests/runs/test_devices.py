"""Choosing a device and its numerics, with mock devices."""

import copy
import ctypes
import random
import shutil
import subprocess
import warnings

import numpy as np
import pytest
import torch

from ebmlab.accel import gpus, nvidia_driver
from ebmlab.accel.cards import GIB
from ebmlab.accel.tf32 import restoring_tf32
from ebmlab.errors import InputError
from ebmlab.randomness import seed_globals
from ebmlab.runs import devices
from ebmlab.runs.devices import computing, device_of, isolated_randomness, passed_on_mps
from ebmlab.runs.execute import execute

NO_KERNELS = "CUDA error: no kernel image is available for execution on the device\nSearch for more."
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040)."


@pytest.fixture
def config(tmp_path):
    return {"device": "auto", "data_dir": tmp_path, "experiment": {"_target_": "a.B"}, "trainer": {}}


def forget_the_cards():
    gpus.try_card.cache_clear()
    devices._choose_card.cache_clear()


@pytest.fixture
def pretend(monkeypatch):
    """Make up CUDA cards. Each is its free memory in GiB, or the error that a kernel raises on it."""
    real_ones = torch.ones

    def make_up(*cards, mps=0, driver=(13, 0), capability=(8, 0), built_for="13.0"):
        def ones(size, device):
            card = cards[torch.device(device).index]
            if isinstance(card, str):
                raise RuntimeError(card)
            return real_ones(size)

        monkeypatch.setattr(torch, "ones", ones)
        monkeypatch.setattr(torch.version, "cuda", built_for)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards) if built_for else 0)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (int(cards[index] * GIB), 80 * GIB))
        monkeypatch.setattr(torch.mps, "device_count", lambda: mps)
        monkeypatch.setattr(nvidia_driver, "cuda_version", lambda: driver if cards else None)
        monkeypatch.setattr(nvidia_driver, "compute_capability", lambda _: capability)
        monkeypatch.setattr(nvidia_driver, "is_exclusive", lambda _: False)
        forget_the_cards()

    yield make_up
    forget_the_cards()


def test_auto_takes_cuda_then_mps_where_it_has_passed_then_the_cpu(config, pretend):
    def chosen(*cards, mps=0):
        pretend(*cards, mps=mps)
        return device_of(config).type

    assert (chosen(), chosen(mps=1), chosen(8, 8, mps=1)) == ("cpu", "cpu", "cuda")
    passed = passed_on_mps(config["data_dir"], config["experiment"]["_target_"])
    passed.parent.mkdir(parents=True)
    passed.touch()
    assert (chosen(), chosen(mps=1), chosen(8, 8, mps=1)) == ("cpu", "mps", "cuda")


@pytest.mark.parametrize(
    ("cards", "expected"),
    [([8, 70], "cuda"), ([NO_KERNELS, 8], "cuda:1"), ([2, 4, 0.5], "cuda:1"), ([0.5, 2, 70], "cuda:2")],
)
def test_auto_takes_a_card_that_works_and_has_room(config, pretend, cards, expected):
    pretend(*cards)
    assert str(device_of(config)) == expected


@pytest.mark.parametrize(
    ("error", "machine", "cause", "remedy"),
    [
        (OLD_DRIVER, {"driver": (12, 4)}, "driver supports CUDA 12.4", "whl/cu126"),
        (OLD_DRIVER, {"driver": (12, 8), "capability": (12, 0)}, "supports CUDA 12.8", "driver 580"),
        (OLD_DRIVER, {"driver": (11, 4), "capability": (7, 0)}, "supports CUDA 11.4", "driver 525"),
        (NO_KERNELS, {"capability": (7, 0)}, "no kernels for its compute capability, 7.0", "whl/cu126"),
        (NO_KERNELS, {"capability": (12, 0), "built_for": "12.6"}, "capability, 12.0", "whl/cu130"),
        (NO_KERNELS, {"capability": (3, 7)}, "capability, 3.7", "pytorch.org/get-started"),
        ("Torch not compiled with CUDA enabled", {"built_for": None}, "built without CUDA", "whl/cu130"),
    ],
)
def test_an_unusable_card_gives_the_cpu_and_advice_once(config, pretend, error, machine, cause, remedy):
    pretend(error, **machine)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [device_of(config).type for _ in range(2)] == ["cpu", "cpu"]
    with pytest.raises(InputError) as refusal:
        device_of(config | {"device": "cuda"})
    (warning,) = caught
    for message in (str(warning.message), str(refusal.value)):
        assert cause in message
        assert remedy in message


def test_a_full_card_is_taken_only_if_it_is_asked_for(config, pretend):
    pretend(0.5)
    with pytest.warns(UserWarning, match="only 0.5 GiB of its memory is free"):
        assert device_of(config).type == "cpu"
    assert device_of(config | {"device": "cuda"}).type == "cuda"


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
def test_cuda_is_exact_unless_the_precision_trades_that(config, pretend, trainer, training, expected):
    pretend(8)
    before = flags()
    with computing(config | {"trainer": trainer}, training):
        assert flags() == expected
    assert flags() == before


@pytest.mark.parametrize("trainer", [{}, {"deterministic": True}, {"deterministic": "warn"}])
def test_a_deterministic_run_has_no_fused_attention_that_would_only_warn(config, pretend, trainer):
    def fused_kernels():
        cuda = torch.backends.cuda
        return cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()

    pretend(8)
    config["trainer"] = trainer
    before = fused_kernels()
    assert devices.numerics(config)["deterministic"]
    with computing(config):
        assert any(fused_kernels()) == (not torch.is_deterministic_algorithms_warn_only_enabled())
    assert fused_kernels() == before


def precisions():
    backends = torch.backends
    switches = backends, backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul
    return [switch.fp32_precision for switch in (*switches, backends.mkldnn.matmul)]


@pytest.mark.parametrize("precision", ["tf32", "ieee"])
@pytest.mark.parametrize(
    "switch", [torch.backends, torch.backends.cudnn, torch.backends.cudnn.conv, torch.backends.cuda.matmul]
)
def test_a_callers_fp32_precision_is_overruled_and_then_restored(config, pretend, switch, precision):
    pretend(8)
    untouched = precisions()
    with restoring_tf32():
        switch.fp32_precision = precision
        before = precisions()
        with computing(config):
            assert precisions()[2:5] == ["ieee"] * 3
            # Lightning reads the older switches, which raise an error if they disagree with the newer.
            assert (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32) == (
                "highest",
                False,
            )
        assert precisions() == before
    assert precisions() == untouched


def test_a_precision_that_a_cpu_run_sets_does_not_reach_the_next_run(config):
    with computing(config | {"device": "cpu"}):
        torch.set_float32_matmul_precision("medium")
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize("starts_within", [False, True])
def test_the_callers_cuda_seed_survives_before_cuda_has_started(monkeypatch, starts_within):
    generator = torch.Generator()  # It stands for the card's.
    monkeypatch.setattr(torch.cuda, "_lazy_seed_tracker", copy.copy(torch.cuda._lazy_seed_tracker))
    monkeypatch.setattr(torch.cuda, "_queued_calls", [])
    monkeypatch.setattr(torch.cuda, "_initialized", False)
    monkeypatch.setattr(torch.cuda, "_cudart", object())
    monkeypatch.setattr(torch._C, "_cuda_init", lambda: None, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 1, raising=False)
    monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
    monkeypatch.setattr(torch.cuda.random, "device_count", lambda: 1)
    torch.manual_seed(123)
    with isolated_randomness():
        seed_globals(0, "parts")
        if starts_within:
            torch.cuda.init()
            assert generator.initial_seed() != 123
    torch.cuda.init()
    assert generator.initial_seed() == 123


def test_the_callers_generators_survive_an_error():
    def draw():
        return random.random(), np.random.random(), torch.rand(()).item()

    def fail():
        seed_globals(1, "parts")
        raise KeyError

    seed_globals(0, "caller")
    expected = draw()
    seed_globals(0, "caller")
    with pytest.raises(KeyError), isolated_randomness():
        fail()
    assert draw() == expected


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


STUB_DRIVER = """
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
int cuDeviceGet(int *handle, int index) { *handle = 10 + index; return index < 2 ? 0 : 101; }
int cuDeviceGetAttribute(int *value, int attribute, int handle) {
    *value = attribute == 75 ? 8 : attribute == 76 ? 6 : attribute == 20 && handle == 11 ? 3 : 0;
    return 0;
}
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="the stub of NVIDIA's driver needs a C compiler")
def test_the_drivers_answers_are_read_as_cuda_h_defines_them(tmp_path, monkeypatch):
    stub = tmp_path / "stub.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", stub, "-x", "c", "-"], input=STUB_DRIVER.encode(), check=True
    )
    monkeypatch.setattr(nvidia_driver, "_library", lambda: ctypes.CDLL(str(stub)))
    assert nvidia_driver.cuda_version() == (12, 4)
    assert [nvidia_driver.compute_capability(index) for index in (1, 2)] == [(8, 6), None]
    assert [nvidia_driver.is_exclusive(index) for index in range(3)] == [False, True, False]
