import math

import pytest
import torch
from scipy import stats
from torch import nn

from ebmlab.energies import MnistEnergy
from ebmlab.errors import InputError
from ebmlab.sampling import Langevin, ReplayBuffer
from ebmlab.sampling.native import library

each_path = pytest.mark.parametrize("backend", ["torch", *(["native"] if library.load() else [])])


def bowl(x):
    return x.square().sum(-1) / 2


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


def test_a_step_adds_noise_clamps_descends_the_clipped_gradient_and_clamps():
    x = torch.linspace(-1, 1, 40).view(20, 2)
    noisy = (x + 0.3 * torch.empty_like(x).normal_(generator=generator())).clamp(-1, 1)
    expected = (noisy - 3 * noisy.clamp(-0.7, 0.7)).clamp(-1, 1)
    torch.testing.assert_close(Langevin(1, 3, 0.3, 0.7, (-1, 1))(bowl, x, generator()), expected)


@pytest.mark.parametrize(("noise", "temperature"), [("tied", 1.0), (0.1, 0.1)])
def test_a_gaussian_chain_settles_at_its_temperature(noise, temperature):
    sampler = Langevin(150, 0.05, noise)
    samples = sampler(bowl, torch.zeros(5000, 4, dtype=torch.float64), generator())
    discretisation = 0.95**2 / (1 - 0.05 / 2)
    assert sampler.temperature == pytest.approx(temperature)
    assert samples.var() == pytest.approx(temperature * discretisation, rel=0.03)


def slope(gradient):
    weight = torch.tensor([[gradient]])
    return lambda x: nn.functional.linear(x, weight).flatten()


@each_path
def test_reflection_folds_any_overshoot_like_a_bouncing_ball(backend):
    def bounce(x):
        while not -1 <= x <= 2:
            x = -2 - x if x < -1 else 4 - x
        return x

    x = torch.linspace(-1, 2, 31)[:, None]
    for push in (0.5, -0.5, 4.0, -40.25):
        result = Langevin(1, 1, 0, None, (-1, 2), backend, "reflect")(slope(push), x)
        assert result.flatten().tolist() == pytest.approx([bounce(v.item() - push) for v in x], abs=1e-5)


@each_path
@pytest.mark.parametrize("walls", ["reflect", "clamp"])
def test_only_reflecting_walls_leave_the_density_on_the_box(backend, walls):
    sampler = Langevin(200, 0.003, "tied", None, (0, 1), backend, walls)
    samples = sampler(slope(2.0), torch.full((4000, 1), 0.5), generator()).flatten()
    distance = stats.kstest(samples, stats.truncexpon(2, scale=0.5).cdf).statistic
    assert (distance < 0.03) == (walls == "reflect")


@each_path
@pytest.mark.parametrize(("schedule", "total"), [("constant", 3), ("linear", 1.875), ("geometric", 1.75)])
def test_a_schedule_scales_the_steps_and_only_tied_noise(backend, schedule, total):
    def run(noise, gradient):
        sampler = Langevin(3, 2, noise, backend=backend, schedule=schedule, final_share=0.25)
        return sampler(slope(gradient), torch.zeros(20_000, 1), generator())

    assert run(0, 1.0).unique().item() == pytest.approx(-2 * total)
    assert run("tied", 0.0).var() == pytest.approx(4 * total, rel=0.03)
    assert run(1, 0.0).var() == pytest.approx(3, rel=0.03)


@each_path
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_contract_holds_in_every_grad_mode(backend, mode):
    energy, sampler = MnistEnergy(4), Langevin(2, 10, 0.005, 0.03, (-1, 1), backend)
    with mode():
        x = torch.zeros(3, 1, 28, 28)
        first, again, other = (sampler(energy, x, generator(seed)) for seed in (0, 0, 1))
        assert sampler(energy, x[:0]).shape == (0, 1, 28, 28)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert not x.any()
    assert not first.requires_grad
    assert all(parameter.grad is None for parameter in energy.parameters())


@pytest.mark.parametrize(
    "change",
    [
        {"steps": -1},
        {"step_size": float("nan")},
        {"noise": -1},
        {"grad_clip": 0},
        {"bounds": (1, 0)},
        {"backend": "c"},
        {"walls": "bounce"},
        {"walls": "reflect"},
        {"bounds": (0, math.inf), "walls": "reflect"},
        {"schedule": "cosine"},
        {"final_share": 0},
    ],
)
def test_bad_settings_are_named(change):
    with pytest.raises(InputError, match=next(iter(change))):
        Langevin(**{"steps": 1, "step_size": 1, "noise": 1} | change)


def test_the_buffer_is_first_in_first_out_like_a_list():
    buffer = ReplayBuffer((1,), capacity=10, initial=3)
    expected = buffer.newest(3).flatten().tolist()
    for start, count in [(10, 4), (20, 5), (30, 13), (50, 1)]:
        new = torch.arange(start, start + count, dtype=torch.float32)
        buffer.add(new[:, None])
        expected = (new.flip(0).tolist() + expected)[:10]
        assert buffer.newest(99).flatten().tolist() == expected
    restored = ReplayBuffer((1,), capacity=10)
    restored.load_state_dict(buffer.state_dict())
    assert restored.newest(99).flatten().tolist() == expected


def test_restarts_are_binomial_and_the_rest_is_drawn_with_replacement():
    buffer = ReplayBuffer((1,), capacity=4, restart_rate=0.05)
    buffer.add(torch.tensor([[2.0], [3.0], [4.0], [5.0]]))
    starts = torch.stack([buffer.starts(128, generator(seed)).flatten() for seed in range(1000)])
    restarts = (starts.abs() <= 1).sum(1).double()
    assert restarts.mean() == pytest.approx(6.4, abs=0.25)
    assert restarts.var() == pytest.approx(6.08, abs=0.9)
    assert starts[starts > 1].unique().tolist() == [2, 3, 4, 5]
