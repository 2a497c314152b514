import pytest
import torch
from scipy.optimize import minimize_scalar

from ebmlab.diversity import capture_features
from ebmlab.energies import MlpEnergy
from ebmlab.errors import InputError
from ebmlab.losses import DenoisingScoreMatching, EnergyDiscrepancy


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize(
    ("loss", "variance"),
    [
        (DenoisingScoreMatching(0.5), 0.64 + 0.25),  # the data, blurred
        (EnergyDiscrepancy(1.0, contrasts=64), 0.64),
    ],
)
def test_the_best_gaussian_is_the_one_that_theory_gives(loss, variance):
    x = 0.8 * torch.randn(10000, 1, generator=generator(1))

    def value(guess):
        return loss(lambda x: x.square().sum(1) / (2 * guess), x, generator()).item()

    best = minimize_scalar(value, bounds=(0.2, 3), options={"xatol": 0.005}).x
    assert best == pytest.approx(variance, rel=0.07)


@pytest.mark.parametrize("loss", [DenoisingScoreMatching(), EnergyDiscrepancy()])
def test_the_gradient_matches_finite_differences(loss):
    x = torch.randn(6, 2, 3, dtype=torch.float64, generator=generator(1))
    weights = torch.randn(6, 4, dtype=torch.float64, generator=generator(2), requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda weights: loss(lambda x: (x.flatten(1) @ weights).tanh().sum(1), x, generator()), weights
    )


@pytest.mark.parametrize("loss", [DenoisingScoreMatching(1e-6), EnergyDiscrepancy()])
def test_the_first_captured_features_are_the_examples(loss):
    energy, x = MlpEnergy(width=5), torch.randn(7, 2, generator=generator())
    with capture_features(energy) as captured:
        loss(energy, x)
    torch.testing.assert_close(captured[-1][:7], energy.trunk(x), atol=1e-4, rtol=0)


def test_the_stabiliser_is_the_discrepancys_floor():
    x = torch.zeros(3, 2)
    value = EnergyDiscrepancy(contrasts=4, stabiliser=2)(lambda x: 1e9 * x.square().sum(1), x, generator())
    assert value.exp() == pytest.approx(2 / 4)


@pytest.mark.parametrize("make", [DenoisingScoreMatching, EnergyDiscrepancy])
def test_no_noise_is_refused(make):
    with pytest.raises(InputError, match="noise must be positive"):
        make(noise=0)
