"""A user's regulariser always gets features of shape (B, D), however many models are trained together."""

import numpy as np
import pytest
import torch

from ebmlab.diversity import (
    Decorrelation,
    RepellingTerm,
    ScaleFreeSpread,
    SpreadRegulariser,
    VarianceCovariance,
    apply_regulariser,
    regularise,
)
from ebmlab.errors import InputError


def minus_variance(features):
    """Compute a penalty that is right only if the first axis is the batch."""
    return -features.var(0).mean()


class SubclassOfOurs(SpreadRegulariser):
    def __call__(self, features):
        return minus_variance(features)


def random_features(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("regulariser", [minus_variance, SubclassOfOurs()])
@pytest.mark.parametrize("models", [(), (1,), (3,), (2, 3)])
def test_a_users_regulariser_is_applied_to_each_model(regulariser, models):
    features = random_features(*models, 7, 4)
    expected = -np.var(features.numpy(), axis=-2, ddof=1).mean(-1)
    torch.testing.assert_close(apply_regulariser(regulariser, features), torch.tensor(expected))


def test_each_model_gets_the_loss_and_gradient_that_it_would_get_alone():
    features = random_features(3, 7, 4).requires_grad_()
    totals, _ = regularise(features.square().mean((1, 2)), features, minus_variance, 0.5)
    totals.sum().backward()
    for model in range(3):
        alone = features[model].detach().requires_grad_()
        total = alone.square().mean() + 0.5 * minus_variance(alone)
        total.backward()
        torch.testing.assert_close(totals[model], total)
        torch.testing.assert_close(features.grad[model], alone.grad)


@pytest.mark.parametrize("regulariser", [minus_variance, SpreadRegulariser()])
def test_a_scalar_loss_gets_the_sum_over_the_leading_axes(regulariser):
    features = random_features(3, 7, 4)
    total, _ = regularise(torch.tensor(2.0), features, regulariser, 0.5)
    torch.testing.assert_close(total, 2 + 0.5 * sum(regulariser(entry) for entry in features))


@pytest.mark.parametrize(
    "ours", [SpreadRegulariser, ScaleFreeSpread, RepellingTerm, Decorrelation, VarianceCovariance]
)
def test_our_regularisers_get_all_models_in_one_call(ours, monkeypatch):
    features = random_features(3, 7, 4)
    expected = ours()(features)
    original = ours.__call__
    shapes = []

    def record_shape(self, features):
        shapes.append(features.shape)
        return original(self, features)

    monkeypatch.setattr(ours, "__call__", record_shape)
    assert torch.equal(apply_regulariser(ours(), features), expected)
    assert shapes == [(3, 7, 4)]


@pytest.mark.parametrize(
    ("regulariser", "found"),
    [(lambda features: features.var(0), r"shape \(4,\)"), (lambda _: 1.0, "a float")],
)
def test_a_regulariser_that_returns_no_scalar_tensor_is_refused(regulariser, found):
    with pytest.raises(InputError, match=f"must return a scalar tensor.*{found}"):
        apply_regulariser(regulariser, random_features(3, 7, 4))
