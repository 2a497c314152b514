import random
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from scipy import stats
from torch import nn

from ebmlab.energies import MnistEnergy
from ebmlab.errors import InputError
from ebmlab.sampling import Langevin, langevin
from ebmlab.sampling.native import library
from ebmlab.sampling.native.kernel import run_chains
from ebmlab.sampling.native.tracing import trace

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="no compiler, so no kernel")
each_build = pytest.mark.parametrize("build", library.instruction_sets())


def native(energy, sampler, x, build, seed=1):
    return run_chains(trace(energy, x), sampler, x, seed, build)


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
    assert Langevin(1, 1, 0).backend_for(MnistEnergy(), torch.zeros(1, 1, 28, 28)).startswith("native")
    assert b"libtorch" not in Path(library.load()._name).read_bytes()


@each_build
@pytest.mark.parametrize("seed", range(40))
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


def test_the_result_does_not_depend_on_threads_or_batch_size():
    energy, x, threads = MnistEnergy(4), torch.zeros(70, 1, 28, 28), torch.get_num_threads()
    results = []
    for count, rows in [(1, 70), (2, 70), (3, 70), (8, 21)]:
        torch.set_num_threads(count)
        results.append(
            Langevin(3, 10, 0.1, backend="native")(energy, x[:rows], torch.Generator().manual_seed(0))
        )
    torch.set_num_threads(threads)
    assert all(torch.equal(result, results[0][: len(result)]) for result in results)


@each_build
def test_a_nan_weight_shows_in_the_samples(build):
    energy = MnistEnergy(4)
    energy.trunk[2].weight.data[0, 0, 1, 1] = float("nan")
    assert native(energy, Langevin(1, 10, 0, 0.03, (-1, 1)), torch.zeros(2, 1, 28, 28), build).isnan().any()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.view_as(x)

    @staticmethod
    def backward(_, gradient):
        return -gradient


FIRST, LAST = nn.Linear(4, 4), nn.Linear(4, 1)
HOOKED = nn.Sequential(nn.Linear(4, 1), nn.Flatten(0))
HOOKED[0].register_full_backward_hook(lambda _, gradients, __: (2 * gradients[0],))
SERVED = {
    "negated": lambda x: -LAST(FIRST(x).relu()).squeeze(-1),
    "swish as a product": lambda x: LAST((h := FIRST(x)) * torch.sigmoid(h)).view(x.shape[0]),
    "shared weights": lambda x: LAST(FIRST(FIRST(x).relu())).flatten(),
}
UNSERVED = {
    "another activation": lambda x: LAST(FIRST(x).tanh()).squeeze(-1),
    "residual": lambda x: LAST(FIRST(x).relu() + x).squeeze(-1),
    "scaled": lambda x: 2 * LAST(x).squeeze(-1),
    "negated inside": lambda x: LAST((-FIRST(x)).relu()).squeeze(-1),
    "sigmoid": lambda x: LAST(FIRST(x).sigmoid()).squeeze(-1),
    "rows mixed": lambda x: LAST(x - x.mean(0)).squeeze(-1),
    "data-dependent": lambda x: (LAST(x) if x.sum() > 1e9 else LAST(FIRST(x))).squeeze(-1),
    "custom backward": lambda x: LAST(Reversed.apply(FIRST(x))).squeeze(-1),
    "hooks": HOOKED,
}


@pytest.mark.parametrize("name", [*SERVED, *UNSERVED])
def test_auto_never_gives_a_wrong_answer(name):
    energy, x = (SERVED | UNSERVED)[name], torch.randn(5, 4, generator=torch.Generator().manual_seed(0))
    auto = Langevin(2, 1, 0)
    assert auto.backend_for(energy, x).startswith("native") == (name in SERVED)
    torch.testing.assert_close(auto(energy, x), Langevin(2, 1, 0, backend="torch")(energy, x))


def test_backend_native_says_why_it_refuses():
    with pytest.raises(InputError, match="tanh"):
        Langevin(1, 1, 0, backend="native")(UNSERVED["another activation"], torch.zeros(2, 4))
    with pytest.raises(InputError, match="float64"):
        Langevin(1, 1, 0, backend="native")(MnistEnergy().double(), torch.zeros(2, 1, 28, 28).double())


def test_without_the_kernel_one_warning_names_the_cost(monkeypatch):
    monkeypatch.setattr(library, "load", lambda: None)
    langevin._warn_of_missing_kernel.cache_clear()
    energy, x = SERVED["negated"], torch.ones(2, 4)
    with warnings.catch_warnings(record=True, action="always") as caught:
        results = [Langevin(1, 1, 0)(energy, x) for _ in range(2)]
    assert ["slower" in str(warning.message) for warning in caught] == [True]
    assert torch.equal(results[0], Langevin(1, 1, 0, backend="torch")(energy, x))
    with pytest.raises(InputError, match="compiler"):
        Langevin(1, 1, 0, backend="native")(energy, x)
