"""Samplers and the replay buffer, with a condition for each row and with bounds for each column."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from ebmlab.errors import InputError
from ebmlab.sampling import AnnealedLangevin, Hmc, Langevin, Mala, ReplayBuffer, estimate_log_partition

SAMPLERS = {
    "langevin": Langevin(300, 0.01, "tied", bounds=(-50, 50), walls="reflect"),
    "mala": Mala(60, 0.3),
    "hmc": Hmc(20, 0.3, leapfrog_steps=4),
    "annealed": AnnealedLangevin(20, step_size=1, blur=1),
}
every_sampler = pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
CENTRES = torch.nn.Embedding.from_pretrained(torch.tensor([[-2.0], [3.0]]), freeze=False)
BOUNDS = ([-0.5, 1.0], [2.0, 1.5])


def around_centre(x, labels):
    return (x - CENTRES(labels)).square().sum(1) / 2


def bowl(x):
    return x.square().sum(1) / 2


def generator():
    return torch.Generator().manual_seed(0)


@every_sampler
def test_each_chain_samples_the_density_of_its_own_condition(sampler):
    with torch.inference_mode():  # as under Lightning's `test`
        labels = torch.arange(4000) % 2
        x = sampler(around_centre, torch.zeros(4000, 1), generator(), condition=labels)
    for label, centre in enumerate([-2, 3]):
        assert stats.kstest(x[label::2, 0], stats.norm(centre).cdf).statistic < 0.08


def test_denoising_takes_a_condition():
    clean = SAMPLERS["annealed"].denoise(around_centre, torch.ones(2, 1), condition=torch.tensor([1, 0]))
    assert clean.tolist() == [[3], [-2]]


@every_sampler
def test_arrays_and_misaligned_conditions_are_refused(sampler):
    with pytest.raises(InputError, match=r"x must be a torch.Tensor, not a numpy.ndarray.*as_tensor"):
        sampler(bowl, np.zeros((4, 1)))
    with pytest.raises(InputError, match=r"condition must be a torch\.Tensor"):
        sampler(around_centre, torch.zeros(4, 1), condition=np.zeros(4, int))
    with pytest.raises(InputError, match="one row for each of the 4 rows"):
        sampler(around_centre, torch.zeros(4, 1), condition=torch.tensor([1]))


@pytest.mark.parametrize("name", ["langevin", "mala", "hmc"])
def test_each_column_has_its_own_truncated_density(name):
    x = replace(SAMPLERS[name], bounds=BOUNDS)(bowl, torch.zeros(3000, 2), generator())
    for column, low, high in zip(x.T, *BOUNDS, strict=True):
        assert stats.kstest(column, stats.truncnorm(low, high).cdf).statistic < 0.04


def test_runaway_annealed_chains_stop_at_each_columns_margin():
    x = replace(SAMPLERS["annealed"], bounds=BOUNDS)(lambda x: -100 * x.sum(1), torch.zeros(1, 2))
    assert x.tolist() == [[8, 7.5]]


@every_sampler
def test_bounds_may_be_arrays_and_must_fit_the_batch(sampler):
    bounded = replace(sampler, bounds=(np.zeros(2), torch.tensor([1.0, 2.0])))
    assert bounded == replace(sampler, bounds=(0, [1, 2]))
    with pytest.raises(InputError, match="limits for 2 columns"):
        bounded(bowl, torch.zeros(2, 3))
    for wrong in [([0, 3], [1, 2]), ([0, 0], [1, 1, 1]), (0, 1, 2), ([[0]], [[1]])]:
        with pytest.raises(InputError, match="one for each column"):
            replace(sampler, bounds=wrong)


def test_the_partition_function_of_a_box_with_unequal_sides():
    expected = np.log(np.sqrt(2 * np.pi) * np.diff(stats.norm.cdf(BOUNDS), axis=0)).sum()
    found = estimate_log_partition(bowl, (2,), BOUNDS, levels=40, generator=generator())
    assert found.log_partition == pytest.approx(expected, abs=0.03)


def test_backends_that_cannot_take_a_condition_say_so():
    x = torch.zeros(1, 1)
    labels = torch.tensor([0])
    assert SAMPLERS["langevin"].backend_for(around_centre, x, condition=labels) == "torch"
    with pytest.raises(InputError, match="native cannot take a condition"):
        replace(SAMPLERS["langevin"], backend="native")(around_centre, x, condition=labels)


def labelled_buffer(**settings):
    return ReplayBuffer((1,), initial=2, condition_shape=(), condition_dtype=torch.long, **settings)


def test_a_chain_starts_from_a_sample_with_its_condition_or_from_noise():
    filled = labelled_buffer(capacity=6, restart_rate=0)
    filled.add(torch.tensor([[10.0], [20], [11], [21], [12]]), condition=torch.tensor([0, 1, 0, 1, 0]))
    buffer = labelled_buffer(capacity=6, restart_rate=0)
    buffer.load_state_dict(filled.state_dict())
    starts = buffer.starts(2700, generator(), condition=torch.arange(2700) % 3)[:, 0]
    values, counts = starts[::3].unique(return_counts=True)
    assert values.tolist() == [10, 11, 12]
    assert stats.chisquare(counts).pvalue > 0.01
    assert starts[1::3].unique().tolist() == [20, 21]
    assert stats.kstest(starts[2::3], stats.uniform(-1, 2).cdf).pvalue > 0.01


def test_chains_that_take_turns_keep_their_conditions():
    buffer = labelled_buffer(capacity=40, restart_rate=0.5)
    buffer.add(torch.arange(40.0)[:, None], condition=torch.arange(40))
    new = torch.arange(100, 140)
    starts, labels = buffer.take_turns_with_conditions(new[:, None].float(), new, generator())
    assert starts[:, 0].tolist() == labels.tolist()
    assert (labels % 100).tolist() == list(range(40))
    assert 10 < (labels < 100).sum() < 30


def test_a_buffer_refuses_conditions_that_it_could_not_keep():
    x = torch.zeros(2, 1)
    with pytest.raises(InputError, match="keeps no conditions"):
        ReplayBuffer((1,)).add(x, condition=torch.zeros(2))
    with pytest.raises(InputError, match="each row needs a condition"):
        labelled_buffer().starts(2)
    with pytest.raises(InputError, match="condition_dtype"):
        labelled_buffer().add(x, condition=torch.zeros(2))
    with pytest.raises(InputError, match=r"numpy\.ndarray"):
        ReplayBuffer((1,)).add(x.numpy())


def test_a_buffers_noise_fills_each_columns_range():
    starts = ReplayBuffer((2,), restart_rate=1, bounds=BOUNDS).starts(2000, generator())
    for column, low, high in zip(starts.T, *BOUNDS, strict=True):
        assert stats.kstest(column, stats.uniform(low, high - low).cdf).pvalue > 0.01


def test_a_buffers_noise_may_be_constant():
    assert not ReplayBuffer((2,), bounds=(0, 0)).starts(5).any()
