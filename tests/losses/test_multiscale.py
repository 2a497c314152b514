import pytest
import torch

from ebmlab.errors import InputError
from ebmlab.losses import MultiscaleMatching
from ebmlab.randomness import stream


def test_at_one_level_it_is_least_at_the_blurred_datas_energy():
    x, loss = 2 * torch.randn(40000, 2, generator=stream(0, "data")), MultiscaleMatching(0.5, 0.5, 0.5)
    values = {
        variance: loss(lambda x, v=variance: x.square().sum(1) / (2 * v), x, stream(0, "test")).item()
        for variance in (3.5, 4.25, 5.2)
    }
    assert min(values, key=values.get) == 4.25
    # The noise's variance given the noisy point, times the level's weight.
    assert values[4.25] == pytest.approx(0.25 * 4 / 4.25 * 8, rel=0.02)


def test_the_levels_span_their_range_and_one_energy_can_remove_them_all():
    seen = []

    def spring(x):
        seen.append(x.detach())
        return x.square().sum(1) / (2 * 0.7**2)

    assert MultiscaleMatching(0.7, 0.2, 4)(spring, torch.zeros(200, 4000), stream(0, "test")) < 1e-9
    levels = seen[0].std(1)
    assert [float(levels.min()), float(levels.max())] == pytest.approx([0.2, 4], rel=0.06)


def test_the_contrast_is_the_likelihoods_gradient():
    slope = torch.zeros(3, requires_grad=True)
    x, sampled = torch.ones(20000, 3), torch.full((20000, 3), 4.0, requires_grad=True)
    plain, contrasted = (
        torch.autograd.grad(
            MultiscaleMatching(contrast=weight)(lambda x: x @ slope, x, stream(0, "test"), sampled),
            [slope, sampled],
            allow_unused=True,
        )
        for weight in (0, 6)
    )
    torch.testing.assert_close(contrasted[0] - plain[0], torch.full((3,), 6 * (1 - 4) / 3), atol=0.05, rtol=0)
    assert contrasted[1] is None


def test_a_chain_that_ran_away_is_left_out_of_the_contrast():
    def gradient(sampled, contrast):
        slope, loss = torch.ones(3, requires_grad=True), MultiscaleMatching(1e-3, 1e-3, 1e-3, contrast)
        value = loss(lambda x: x @ slope, torch.ones(2, 3), stream(0, "test"), sampled)
        return torch.autograd.grad(value, slope)[0]

    sampled = torch.tensor([[4.0] * 3, [1e6] * 3])
    added = gradient(sampled, 6) - gradient(sampled, 1e-9)
    torch.testing.assert_close(added, torch.full((3,), 6 * (1 - 4) / 2 / 3), atol=0.05, rtol=0)


def test_coarse_errors_are_means_over_patches_of_any_image_size():
    x = torch.zeros(4, 3, 6, 9)
    flat, stripes = torch.full((6, 9), 0.1), 0.1 * (-1) ** torch.arange(6.0)[:, None].expand(6, 9)

    def added(error):
        def energy(x):
            return (x.square() / 2 + error * x).sum((1, 2, 3))

        plain, weighed = (MultiscaleMatching(1, 1, 1, coarse=weight)(energy, x) for weight in (0, 2))
        return (weighed - plain).item()

    assert added(flat) == pytest.approx(2 * (4 + 16) * 0.1**2 * 5, rel=1e-3)
    assert added(stripes) == pytest.approx(0, abs=1e-5)
    with pytest.raises(InputError, match="coarse needs images"):
        MultiscaleMatching(coarse=1)(lambda x: x.square().sum(1), torch.zeros(4, 2))


@pytest.mark.parametrize(
    "settings", [{"blur": 5}, {"least_blur": 0}, {"contrast": -1}, {"chains": 0}, {"coarse": -1}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        MultiscaleMatching(**settings)
