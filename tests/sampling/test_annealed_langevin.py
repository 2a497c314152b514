from itertools import islice

import pytest
import torch

from ebmlab.errors import InputError
from ebmlab.randomness import stream
from ebmlab.sampling import AnnealedLangevin, ReplayBuffer


def gaussian(variance):
    return lambda x: x.square().sum(1) / (2 * variance)


@pytest.mark.parametrize("step_size", [0.05, 0.25, 0.45])
def test_a_gaussian_is_sampled_exactly_even_by_large_steps(step_size):
    variances = torch.tensor([0.25, 1.0])
    sampler = AnnealedLangevin(150, step_size, blur=0.5)
    x = sampler(lambda x: (x.square() / variances).sum(1) / 2, torch.ones(20000, 2), stream(0, "test"))
    torch.testing.assert_close(x.var(0), variances, rtol=0.03, atol=0)
    assert x.mean(0).abs().max() < 0.02


def test_the_noise_falls_geometrically_and_then_stays_while_the_chain_still_moves():
    sampler = AnnealedLangevin(0, 0.25, blur=0.5, annealing=3, first_blur=4)
    states = list(islice(sampler.states(gaussian(0.25), torch.zeros(20000, 1), stream(0, "test")), 1, 40))
    assert [float(x.std()) for x in states] == pytest.approx([2, 1] + [0.5] * 37, rel=0.02)
    assert float((states[-1] - states[-3]).std()) == pytest.approx(0.5 * 2**0.5, rel=0.02)


def test_a_chain_that_runs_away_is_held_near_the_bounds():
    sampler = AnnealedLangevin(200, 0.25, blur=0.5, bounds=(-1, 1))
    assert sampler(gaussian(0.01), torch.ones(3, 2), stream(0, "test")).abs().unique().tolist() == [4]


def test_a_step_of_denoising_is_the_posterior_mean():
    # The data has variance 3 and the blur has variance 1, so the posterior mean is 3/4 of x.
    x = torch.randn(5, 2)
    with torch.inference_mode():
        for steps in (1, 2):
            denoised = AnnealedLangevin(0, 1, blur=1, denoising=steps).denoise(gaussian(4), x)
            torch.testing.assert_close(denoised, x * 0.75**steps)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"step_size": 2}, "run away"), ({"steps": -1}, "negative"), ({"denoising": 0}, "denoising")],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        AnnealedLangevin(**{"steps": 1, "step_size": 1, "blur": 1} | settings)


@pytest.mark.parametrize("capacity", [6, 7])
def test_chains_that_take_turns_never_fork_or_start_from_noise(capacity):
    buffer = ReplayBuffer((1,), capacity, restart_rate=0, initial=3)
    for step in range(20):
        buffer.add(buffer.take_turns(torch.tensor([[10.0 + step], [100.0 + step]])))
    assert len(buffer.storage.unique()) == capacity
    assert 10 <= buffer.storage.min() <= (buffer.storage % 90).max() < 15


def test_chains_that_take_turns_restart_at_their_rate():
    buffer = ReplayBuffer((1,), 5000, restart_rate=0.2, initial=1)
    for _ in range(2):
        buffer.add(torch.zeros(5000, 1))
    assert float(buffer.take_turns(torch.ones(5000, 1), stream(0, "test")).mean()) == pytest.approx(
        0.2, abs=0.02
    )
