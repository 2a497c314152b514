import pytest
import torch
from torch import nn

from ebmlab.diversity import (
    SpreadRegulariser,
    capture_features,
    pairwise_spread,
    regularise,
    require_bounded,
    theta,
)
from ebmlab.errors import DivergenceError, InputError


def double_loop(features):
    return torch.tensor([sum((a - b) ** 2 for a in row for b in row) for row in features.tolist()]).double()


@pytest.mark.parametrize("width", [1, 2, 7, 64])
@pytest.mark.parametrize("offset", [0.0, 1e3, 1e6])
def test_spread_equals_the_double_loop_in_float32(width, offset):
    features = torch.randn(5, width, generator=torch.Generator().manual_seed(width)) + offset
    torch.testing.assert_close(pairwise_spread(features).double(), double_loop(features), rtol=1e-5, atol=0)


def test_spread_gradient_matches_finite_differences():
    assert torch.autograd.gradcheck(
        pairwise_spread, torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    )


def test_both_readings_are_sums_over_their_examples():
    features = torch.randn(128, 6, dtype=torch.float64)
    total = double_loop(features).sum()
    assert SpreadRegulariser()(features) == pytest.approx(-total)
    assert SpreadRegulariser()(features.repeat(3, 1)) == pytest.approx(-total)
    assert SpreadRegulariser("dataset_sum", 60000)(features) == pytest.approx(-total * 60000 / 128)


@pytest.mark.parametrize("arguments", [("mean",), ("dataset_sum",)])
def test_an_unknown_or_incomplete_reading_is_refused(arguments):
    with pytest.raises(InputError, match="reading"):
        SpreadRegulariser(*arguments)


@pytest.mark.parametrize("tau", [0.5, 0.95, 1.0])
def test_a_share_tau_of_the_examples_is_theta_diverse(tau):
    features = torch.randn(200, 4, dtype=torch.float64)
    share = (double_loop(features) / 2 >= theta(features, tau) ** 2 * (1 - 1e-6)).double().mean()
    assert tau <= share <= tau + 0.011


def test_features_are_the_last_linear_layers_input_and_the_hook_is_removed():
    network, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), torch.randn(2, 3)
    with capture_features(network) as last, capture_features(network, "0") as first:
        network(x)
    network(x)
    assert [len(last), len(first)] == [1, 1]
    assert torch.equal(last[0], network[:2](x))
    assert first[0] is x
    with pytest.raises(InputError, match=r"no layer 'head'.*0, 1, 2"), capture_features(network, "head"):
        pass


@pytest.mark.parametrize("beta", [0.0, 1e-30, -0.5])
def test_gradient_ratio_has_its_closed_form_and_changes_no_gradient(beta):
    features = torch.tensor([[1.0, 3.0]], requires_grad=True)
    total, diagnosis = regularise(2 * features.sum(), features, SpreadRegulariser(), beta, [features])
    # The regulariser is -256 (a - b)², so its gradient is ±1024 in each entry, against the loss's 2.
    assert diagnosis == pytest.approx({"gradient_ratio": 512 * abs(beta), "diversity": 2.0}, rel=1e-5, abs=0)
    assert features.grad is None
    total.backward()
    assert features.grad[0].tolist() == pytest.approx([2 + 1024 * beta, 2 - 1024 * beta])


@pytest.mark.parametrize("value", [1e7, float("nan"), float("inf")])
def test_a_runaway_is_caught_whether_finite_or_not(value):
    require_bounded(torch.ones(2, 2), torch.ones(2))
    with pytest.raises(DivergenceError, match="features"):
        require_bounded(torch.full((2, 2), value))
    with pytest.raises(DivergenceError, match="energies"):
        require_bounded(torch.ones(2, 2), torch.full((2,), value))
