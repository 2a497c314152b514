import random
import shutil
import warnings
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from scipy import stats
from torch import nn

from ebmlab.energies import MlpEnergy, MnistEnergy
from ebmlab.errors import InputError
from ebmlab.sampling import Langevin, langevin
from ebmlab.sampling.native import library
from ebmlab.sampling.native.kernel import run_chains
from ebmlab.sampling.native.tracing import trace

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="no compiler, so no kernel")
each_build = pytest.mark.parametrize("build", library.instruction_sets())


def native(energy, sampler, x, build, seed=1):
    return run_chains(trace(energy, x), sampler.plan, x, seed, build)


def random_network(seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    shape = (choose.choice([1, 2, 3]), choose.randint(7, 13), choose.randint(7, 13))
    layers, probe = [], torch.zeros(1, *shape)
    for _ in range(choose.randint(0, 3)):
        dilation = choose.choice([1, 1, 2])
        kernel = [choose.randint(1, min(4, (side - 1) // dilation + 1)) for side in probe.shape[2:]]
        stride, padding = ([choose.randint(low, 3) for _ in "yx"] for low in (1, 0))
        arguments = (choose.randint(1, 35), kernel, stride, padding, dilation)
        layers.append(nn.Conv2d(probe.shape[1], *arguments, bias=choose.random() < 0.7))
        probe = layers[-1](probe)
        layers.append(choose.choice([nn.SiLU(), nn.ReLU(inplace=True), nn.Identity()]))
    width = choose.randint(1, 40)
    head = [nn.Linear(probe.numel(), width), choose.choice([nn.SiLU(), nn.ReLU()]), nn.Linear(width, 1)]
    return nn.Sequential(*layers, nn.Flatten(), *head, nn.Flatten(0)), shape


def test_the_kernel_is_built_by_default_and_needs_no_libtorch():
    assert Langevin(9, 1, 0).backend_for(MnistEnergy(), torch.zeros(128, 1, 28, 28)).startswith("native")
    assert b"libtorch" not in Path(find_spec("ebmlab.sampling.native._kernel").origin).read_bytes()


@each_build
@pytest.mark.parametrize("seed", range(20))
def test_random_networks_and_batch_sizes_match_autograd(build, seed):
    energy, shape = random_network(seed)
    x = torch.randn([1, 15, 16, 17, 37][seed % 5], *shape)
    sampler = Langevin(2, 20.0, 0.0, backend="torch")
    expected = sampler(energy, x) - x
    torch.testing.assert_close(native(energy, sampler, x, build) - x, expected, rtol=1e-3, atol=5e-6)


@each_build
def test_the_papers_chain_matches_a_plain_loop_given_the_same_noise(build):
    torch.manual_seed(0)
    energy, x = MnistEnergy(), torch.rand(19, 1, 28, 28) * 2 - 1
    for parameter in energy.parameters():
        parameter.data *= 4  # steep enough for the clip and the bounds to act
    # With no step, a chain from zero is the running sum of its noise.
    walks = torch.stack([native(energy, Langevin(k, 0, 0.05), torch.zeros_like(x), build) for k in range(4)])
    expected, clipped = x, 0
    for noise in walks.diff(dim=0):
        noisy = (expected + noise).clamp(-1, 1).requires_grad_()
        (gradient,) = torch.autograd.grad(energy(noisy).sum(), noisy)
        clipped += (gradient.abs() > 0.03).sum()
        expected = (noisy.detach() - 2 * gradient.clamp(-0.03, 0.03)).clamp(-1, 1)
    assert clipped > 100
    result = native(energy, Langevin(3, 2, 0.05, 0.03, (-1, 1)), x, build)
    torch.testing.assert_close(result, expected, rtol=0, atol=5e-5)


@each_build
@pytest.mark.parametrize("schedule", ["constant", "linear", "geometric"])
def test_walls_and_schedules_match_the_torch_path(build, schedule):
    energy, shape = random_network(3)
    x = torch.randn(21, *shape) / 4
    sampler = Langevin(4, 30.0, 0.0, None, (-0.1, 0.2), "torch", "reflect", schedule, 0.3)
    torch.testing.assert_close(native(energy, sampler, x, build), sampler(energy, x), rtol=0, atol=2e-5)


@each_build
def test_the_noise_is_normal_and_independent(build):
    energy, zeros = nn.Sequential(nn.Linear(501, 1), nn.Flatten(0)), torch.zeros(2000, 501)
    first, both = (native(energy, Langevin(steps, 0, 1), zeros, build).double() for steps in (1, 2))
    assert stats.kstest(first.flatten(), "norm").pvalue > 0.01
    assert (first**4).mean() == pytest.approx(3, abs=0.04)
    assert 35 < (first.abs() > 4).sum() < 95  # 63 expected
    next_seed = native(energy, Langevin(1, 0, 1), zeros, build, seed=2).double()
    for other in (first.roll(1, 0), first.roll(16, 0), first.roll(1, 1), both - first, next_seed):
        assert abs((first * other).mean()) < 0.004
        assert (first**2 * other**2).mean() == pytest.approx(1, abs=0.012)


@pytest.mark.parametrize("pool", ["torch's", "Python's"])
def test_the_result_does_not_depend_on_threads_or_batch_size(monkeypatch, pool):
    if pool == "Python's":
        monkeypatch.setattr("ebmlab.accel.threads.torchs_openmp", lambda: None)
    energy, x, before = MnistEnergy(4), torch.zeros(70, 1, 28, 28), torch.get_num_threads()
    results = []
    for count, rows in [(1, 70), (2, 70), (3, 70), (8, 21)]:
        torch.set_num_threads(count)
        results.append(
            Langevin(3, 10, 0.1, backend="native")(energy, x[:rows], torch.Generator().manual_seed(0))
        )
    torch.set_num_threads(before)
    assert all(torch.equal(result, results[0][: len(result)]) for result in results)


@each_build
def test_a_nan_weight_shows_in_the_samples(build):
    energy = MnistEnergy(4)
    energy.trunk[2].weight.data[0, 0, 1, 1] = float("nan")
    assert native(energy, Langevin(1, 10, 0, 0.03, (-1, 1)), torch.zeros(2, 1, 28, 28), build).isnan().any()


@each_build
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda shape: MnistEnergy(10, shape), (3, 32, 32)),
        (lambda shape: MlpEnergy(shape, 200), (2,)),
        (lambda shape: MlpEnergy(shape, 50, 3, "silu"), (3, 5, 7)),
    ],
)
def test_colour_images_and_mlps_match_autograd(build, make, shape):
    torch.manual_seed(0)
    energy, x, sampler = make(shape), torch.randn(19, *shape), Langevin(2, 20.0, 0.0, backend="torch")
    expected = sampler(energy, x) - x
    torch.testing.assert_close(native(energy, sampler, x, build) - x, expected, rtol=1e-3, atol=5e-6)


@each_build
def test_silus_slope_is_right_to_float_precision_over_its_whole_range(build):
    x, one = torch.linspace(-100, 100, 20_001)[:, None], torch.ones(1, 1)
    sampler = Langevin(1, 2.0**20, 0.0, backend="torch")

    def energy(x):
        return nn.functional.silu(nn.functional.linear(x, one)).flatten()

    gate = x.double().sigmoid()
    slopes = (x - native(energy, sampler, x, build)).double() / sampler.step_size
    torch.testing.assert_close(slopes, gate + x * gate * (1 - gate), rtol=0, atol=2e-6)


@pytest.mark.parametrize(
    ("energy", "chains", "steps", "count", "build", "expected"),
    [
        (MnistEnergy, 128, 60, 2, "avx2", True),
        (MnistEnergy, 32, 20, 64, "portable", False),
        (MnistEnergy, 128, 60, 2, "portable", True),
        (lambda: MnistEnergy(128), 1, 60, 1, "avx2", False),
        (lambda: MlpEnergy((784,), 1000), 128, 20, 1, "avx512", True),
        (lambda: MlpEnergy((784,), 1000), 128, 1, 1, "avx512", False),
        (lambda: MlpEnergy((784,), 1000), 128, 20, 32, "avx512", False),
        (lambda: MlpEnergy((784,), 1000), 128, 20, 1, "portable", False),
        (lambda: MlpEnergy((784,), 3000), 128, 20, 1, "avx512", False),
    ],
)
def test_auto_chooses_from_the_shapes(monkeypatch, energy, chains, steps, count, build, expected):
    monkeypatch.setattr(torch, "get_num_threads", lambda: count)
    monkeypatch.setattr(library, "instruction_sets", lambda: (build,))
    job = (energy(), torch.zeros(chains, 1, 28, 28))
    assert Langevin(steps, 1, 0).backend_for(*job) == (f"native ({build})" if expected else "torch")
    assert Langevin(steps, 1, 0, backend="native").backend_for(*job) == f"native ({build})"


def test_without_the_kernel_one_warning_names_the_cost(monkeypatch):
    monkeypatch.setattr(library, "load", lambda: None)
    langevin.warn_of_missing_kernel.cache_clear()
    energy, x = MlpEnergy(width=4), torch.ones(2, 2)
    with warnings.catch_warnings(record=True, action="always") as caught:
        results = [Langevin(1, 1, 0)(energy, x) for _ in range(2)]
    assert ["slower" in str(warning.message) for warning in caught] == [True]
    assert torch.equal(results[0], Langevin(1, 1, 0, backend="torch")(energy, x))
    with pytest.raises(InputError, match="compiler"):
        Langevin(1, 1, 0, backend="native")(energy, x)
