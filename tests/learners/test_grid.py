"""Tests the batched grid search against plain training of one setting at a time."""

import io
from dataclasses import replace
from functools import partial

import pytest
import torch

from ebmlab import fenchel_young as fy
from ebmlab.diversity import theta
from ebmlab.errors import DivergenceError, InputError
from ebmlab.learners import Grid, GridSearch
from ebmlab.learners.holdout import holdout
from ebmlab.randomness import batch_indices, seeded, stream

LOSS = fy.FenchelYoungLoss()
GRID = Grid((0.003, 0.05), (0.001, 0.3), steps=6, batch_size=16, select_by="squared_error")
X = torch.randn(80, 9, generator=stream(0, "x"), dtype=torch.float64)
Y = (X[:, :3] + X[:, 3:6] > 0).double()


class OwnEnergy(fy.StructuredEnergy):
    def __init__(self, features, outputs):
        super().__init__()
        layers = torch.nn.Linear(features, 4), torch.nn.Tanh(), torch.nn.Linear(4, outputs)
        self.unary = torch.nn.Sequential(*layers)
        self.argmax = fy.Argmax(lambda v, p: (v * p).sum(-1) - (v * p).logsumexp(-1), fy.Gini())

    def forward(self, x):
        return self.unary(x)


class SharedHeadEnergy(fy.StructuredEnergy):
    """Scores every label with one head, whose input therefore has shape (B, labels, D)."""

    def __init__(self, features, outputs):
        super().__init__()
        self.embed = torch.nn.Linear(features, outputs * 4)
        self.head = torch.nn.Linear(4, 1)
        self.argmax = fy.Argmax(fy.Bilinear(), fy.Gini())

    def forward(self, x):
        return self.head(self.embed(x).unflatten(-1, (-1, 4))).squeeze(-1)


def build(energy=fy.PairwiseEnergy):
    with seeded(0, "initialisation"):
        return energy(9, 3).double()


def advance(search, optimiser, steps):
    """Run some steps of a search, as a user's own training loop would."""
    for step in steps:
        optimiser.zero_grad()
        search.loss(step)[0].backward()
        optimiser.step()


def plain_training(model, loss, rows, purpose, rate, l2, beta):
    """Train one setting with PyTorch's Adam, and with the penalty and regulariser written out."""
    optimiser = torch.optim.Adam(model.parameters(), rate)
    for step in range(GRID.steps):
        optimiser.param_groups[0]["lr"] = rate * (1 - step / GRID.steps)
        batch = rows[batch_indices(len(rows), GRID.batch_size, 0, step, purpose)]
        value = loss(model.argmax, model(X[batch]), Y[batch]).mean()
        value += l2 / 2 * sum(w.square().sum() for name, w in model.named_parameters() if "bias" not in name)
        if beta:
            features = model.unary[:2](X[batch])
            value -= beta * 128 * (features[:, None] - features[:, :, None]).square().sum((1, 2)).mean()
        optimiser.zero_grad()
        value.backward()
        optimiser.step()
    return model


@pytest.mark.parametrize(
    ("energy", "loss", "beta"),
    [
        (fy.LinearEnergy, LOSS, 0),
        (fy.UnaryEnergy, fy.SquaredErrorLoss(project=False), 1e-4),
        (fy.PairwiseEnergy, LOSS, 1e-4),
        (fy.PairwiseEnergy, fy.PerceptronLoss(), 0),
        (fy.PairwiseEnergy, fy.EnergyLoss(), 0),
        (fy.PairwiseEnergy, fy.CrossEntropyLoss(), 0),
        (partial(fy.PairwiseEnergy, rank=2, solver="coordinate_ascent"), LOSS, 0),
        (partial(fy.SpenEnergy, omega="shannon"), fy.CrossEntropyLoss(), 0),
        (fy.ConcaveSpenEnergy, LOSS, 1e-4),
        (OwnEnergy, LOSS, 1e-4),
    ],
)
def test_grid_equals_the_settings_run_one_by_one(energy, loss, beta):
    search = GridSearch(build(energy), loss, X, Y, GRID, beta=beta)
    search.fit()
    fit, held = holdout(80, 0.25, 0)
    errors = []
    for member, setting in enumerate(GRID.settings):
        alone = plain_training(build(energy), loss, fit, "search batches", *setting, beta)
        torch.testing.assert_close([w[member] for w in search.candidates.copies], list(alone.parameters()))
        errors.append((alone.predict(X[held]) - Y[held]).square().mean().item())
    assert search.validation_errors.tolist() == pytest.approx(errors, rel=1e-5)
    assert search.best == GRID.settings[errors.index(min(errors))]
    refit = plain_training(build(energy), loss, torch.arange(80), "batches", *search.best, beta)
    torch.testing.assert_close(search.model.state_dict(), refit.state_dict())


@pytest.mark.parametrize("energy", [fy.UnaryEnergy, fy.PairwiseEnergy, fy.SpenEnergy])
@pytest.mark.parametrize("loss", [LOSS, fy.PerceptronLoss(), fy.CrossEntropyLoss()])
def test_a_setting_that_blows_up_spoils_no_other(energy, loss):
    calm = replace(GRID, select_by="accuracy")
    wild = replace(calm, learning_rates=(1e300, *calm.learning_rates))
    calm, wild = (GridSearch(build(energy), loss, X, Y, grid) for grid in (calm, wild))
    torch.testing.assert_close(wild.fit().state_dict(), calm.fit().state_dict())
    assert wild.validation_errors.tolist() == [torch.inf] * 2 + calm.validation_errors.tolist()
    assert wild.loss(2)[0].isfinite()


@pytest.mark.parametrize("penalties", [(0.1,), (0.1, 1)])
def test_divergence_of_every_setting_is_an_error(penalties):
    with pytest.raises(DivergenceError, match="lower rates"):
        GridSearch(build(), LOSS, X, Y, Grid((1e300,), penalties, steps=4)).fit()


@pytest.mark.parametrize("validation", [None, (X[:20] + 0.1, Y[:20])])
def test_a_grid_of_one_setting_is_validated_too(validation):
    whole = GridSearch(build(), LOSS, X, Y, GRID, validation=validation)
    whole.fit()
    one = replace(GRID, learning_rates=(0.05,), l2_penalties=(0.3,))
    search = GridSearch(build(), LOSS, X, Y, one, validation=validation)
    model = search.fit()
    before = model.predict(X)
    expected = whole.held_out_errors()[-1]
    if validation:
        expected = (model.predict(validation[0]) - Y[:20]).square().mean()
    assert search.held_out_errors().item() == pytest.approx(expected.item())
    assert model.predict(X).equal(before)


@pytest.mark.parametrize("stop", [3, 6, 7])
def test_resuming_is_bit_identical(stop):
    whole, first, second = (GridSearch(build(), LOSS, X, Y, GRID) for _ in range(3))
    optimiser = first.optimiser()
    checkpoint = io.BytesIO()
    advance(first, optimiser, range(stop))
    torch.save((first.state_dict(), optimiser.state_dict()), checkpoint)
    weights, moments = torch.load(io.BytesIO(checkpoint.getvalue()), weights_only=True)
    optimiser = second.optimiser()
    second.load_state_dict(weights)
    optimiser.load_state_dict(moments)
    advance(second, optimiser, range(stop, second.steps))
    whole.fit()
    torch.testing.assert_close(second.state_dict(), whole.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("energy", [fy.PairwiseEnergy, OwnEnergy])
def test_a_users_regulariser_sees_one_model_at_a_time(energy):
    shapes = set()

    def variance_over_examples(features):
        shapes.add(tuple(features.shape[:-1]))
        return -features.var(0).mean()

    def train(grid):
        search = GridSearch(build(energy), LOSS, X, Y, grid, beta=0.5, regulariser=variance_over_examples)
        search.fit()
        return search

    search = train(GRID)
    search.loss(search.steps - 1, diagnose=True)
    assert shapes == {(GRID.batch_size,)}
    # The first copy must not depend on which other settings share its grid.
    smaller = train(replace(GRID, learning_rates=GRID.learning_rates[:1]))
    torch.testing.assert_close(
        [copies[0] for copies in search.candidates.copies],
        [copies[0] for copies in smaller.candidates.copies],
    )


def test_beta_raises_diversity_and_is_diagnosed():
    grid = Grid((0.02,), (0.01,), steps=30)
    diversities = []
    for beta in (0, 1e-3):
        search = GridSearch(build(partial(fy.PairwiseEnergy, hidden=8)), LOSS, X, Y, grid, beta=beta)
        diversities.append(theta(search.fit().unary[:2](X)))
        assert (search.loss(0, diagnose=True)[1]["gradient_ratio"] > 0) == (beta > 0)
    assert diversities[1] > 1.5 * diversities[0]


@pytest.mark.parametrize("energy", [fy.UnaryEnergy, fy.PairwiseEnergy])
def test_continuous_targets_are_learnt(energy):
    y = X[:, :3].sigmoid()
    model = build(partial(energy, hidden=16))
    grid = Grid((0.03,), (1e-4, 1.0), steps=60, select_by="squared_error")
    GridSearch(model, LOSS, X, y, grid, groups=torch.arange(80) // 10).fit()
    assert (model.predict(X) - y).square().mean() < 0.05 * y.var()


def test_a_model_that_diverged_does_not_predict():
    model = build()
    torch.nn.init.constant_(model.factor.weight, torch.inf)
    with pytest.raises(DivergenceError, match="not finite"):
        model.predict(X)


def test_holdout_keeps_groups_whole():
    groups = torch.arange(80) % 8
    fit, held = holdout(80, 0.25, 1, groups)
    assert sorted([*fit.tolist(), *held.tolist()]) == list(range(80))
    assert len(held) == 20
    assert not set(groups[fit].tolist()) & set(groups[held].tolist())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": Y[:5]}, "a row for each"),
        ({"y": Y[:, :2]}, "has shape"),
        ({"y": torch.cat([Y[1:], Y[:1] + 2])}, "domain"),
        ({"x": X[:, :4]}, "cannot take rows"),
        ({"x": X / 0}, "infinite"),
        ({"y": Y / 2, "grid": Grid()}, "select_by"),
        ({"groups": [0] * 80}, "2 groups"),
        ({"model": build(fy.LinearEnergy), "beta": 1e-3}, "no effect"),
        ({"model": build(SharedHeadEnergy), "beta": 1e-3}, "have 3 axes"),
        ({"grid": Grid([0.1] * 2000, [0.1] * 2000)}, "limit"),
    ],
)
def test_bad_input_is_refused_before_training(changes, message):
    arguments = {"model": build(), "loss": LOSS, "x": X, "y": Y, "grid": GRID}
    with pytest.raises(InputError, match=message):
        GridSearch(**arguments | changes)
