"""These tests hold every sampler to the same contract, on targets with known moments."""

import math
from dataclasses import replace

import pytest
import torch
from scipy import stats

from ebmlab.errors import InputError
from ebmlab.sampling import Hmc, Langevin, Mala

SAMPLERS = {
    "langevin": Langevin(300, 0.01, "tied", bounds=(-50, 50), walls="reflect"),
    "mala": Mala(100, 0.15),
    "hmc": Hmc(25, 0.3, leapfrog_steps=4),
}
every_sampler = pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
MEAN, COVARIANCE = torch.tensor([1.0, -0.5]), torch.tensor([[0.5, 0.2], [0.2, 0.3]])


def gaussian(x):
    return ((x - MEAN) @ COVARIANCE.inverse() * (x - MEAN)).sum(1) / 2


def bowl(x):
    return x.flatten(1).square().sum(1) / 2


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


@every_sampler
@pytest.mark.parametrize("schedule", ["constant", "linear", "geometric"])
def test_it_finds_a_gaussians_mean_and_covariance(sampler, schedule):
    sampler = replace(sampler, schedule=schedule, final_share=0.5)
    x = sampler(gaussian, torch.zeros(4000, 2), generator())
    torch.testing.assert_close(x.mean(0), MEAN, atol=0.05, rtol=0)
    torch.testing.assert_close(x.T.cov(), COVARIANCE, atol=0.04, rtol=0)


@every_sampler
def test_within_bounds_it_finds_the_truncated_density(sampler):
    x = replace(sampler, bounds=(-0.5, 2.0))(bowl, torch.zeros(4000, 1), generator())
    assert stats.kstest(x.flatten(), stats.truncnorm(-0.5, 2.0).cdf).statistic < 0.04


@every_sampler
def test_it_is_a_function_of_its_generator_and_touches_nothing(sampler):
    sampler, x = replace(sampler, steps=3), torch.ones(5, 2, 3, requires_grad=True)
    scale = torch.ones((), requires_grad=True)
    first, again, other = (sampler(lambda x: scale * bowl(x), x, generator(seed)) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert (first.shape, first.requires_grad, scale.grad) == (x.shape, False, None)
    assert (x == 1).all()
    with torch.inference_mode():
        assert torch.equal(sampler(bowl, torch.ones(5, 2, 3), generator()), first)


@every_sampler
@pytest.mark.parametrize("wrong", [{"steps": -1}, {"step_size": -1}, {"bounds": (1, 0)}, {"schedule": "up"}])
def test_bad_settings_are_named(sampler, wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        replace(sampler, **wrong)


def test_mala_accepts_as_the_textbook_formula_and_has_no_bias_at_a_large_step():
    step, x = 1.2, torch.randn(40000, 1, generator=generator(1))
    proposed = (1 - step) * x + math.sqrt(2 * step) * torch.randn(x.shape, generator=generator(2))
    there, back = (
        (b - (1 - step) * a).square().sum(1) / (4 * step) for a, b in ((x, proposed), (proposed, x))
    )
    expected = (bowl(x) - bowl(proposed) + there - back).exp().clamp(max=1).mean()
    ends, accepted = Mala(10, step).run(bowl, x, generator())
    assert accepted.mean().item() == pytest.approx(expected.item(), abs=0.01)
    assert ends.var().item() == pytest.approx(1, abs=0.03)  # unadjusted steps would give 2.5


def test_a_proposal_where_the_energy_is_undefined_is_rejected():
    x = Hmc(60, 0.3)(lambda x: (x - 2 * x.log()).sum(1), torch.ones(3000, 1), generator())
    assert stats.kstest(x.flatten(), stats.gamma(3).cdf).statistic < 0.04
