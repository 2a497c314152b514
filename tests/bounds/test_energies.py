import pytest
import torch
from torch.nn import functional

from ebmlab.bounds import (
    AbsoluteEnergy,
    ClassificationEnergy,
    ImplicitEnergy,
    SquaredEnergy,
    SyntheticTask,
    assess,
    minimise_among,
    minimise_between,
)
from ebmlab.randomness import seeded

ENERGIES = [SquaredEnergy, AbsoluteEnergy, ClassificationEnergy, ImplicitEnergy]


@pytest.fixture(autouse=True)
def _seeded():
    with seeded(0, "test"):
        yield


@pytest.mark.parametrize("kind", [SquaredEnergy, AbsoluteEnergy])
def test_regression_predicts_the_clipped_inner_model(kind):
    energy, x = kind(3), 20 * torch.randn(200, 3)
    expected = energy.inner[0](x).detach().clamp(-1, 1)
    assert 0.1 < (expected.abs() == 1).float().mean() < 0.9
    assert torch.allclose(minimise_between(energy, x, -1, 1), expected, atol=1e-4)


def test_classification_predicts_the_sign():
    energy, x = ClassificationEnergy(3), 5 * torch.randn(200, 3)
    predicted = minimise_among(energy, x, torch.tensor([-1, 1]))
    assert torch.equal(predicted, energy.inner[0](x).sign())
    assert len(predicted.unique()) == 2


def test_implicit_regression_finds_one_of_two_answers():
    energy, x = ImplicitEnergy(1, width=2), torch.linspace(0.1, 0.9, 50)[:, None]
    for model, weights in zip(energy.inner, ([0.5, 0.0], [1.0, 1.0]), strict=True):  # x / 2 and |y|
        model.load_state_dict(
            {"rows": torch.tensor([[1.0, 0], [-1, 0]]), "head.weight": torch.tensor([weights])}
        )
    assert torch.allclose(minimise_between(energy, x, -1, 1).abs(), x[:, 0] / 2, atol=1e-4)


def test_the_deeper_of_two_wells_is_found():
    def wells(x, y):
        return torch.minimum((y - x).square(), y.square() + 0.01)

    x = torch.tensor([-0.777, 0.913])
    assert torch.allclose(minimise_between(wells, x, -1, 1), x, atol=1e-4)


def test_projection_keeps_a_model_in_its_class():
    model = SquaredEnergy(2, weight_bound=0.3, feature_norm=1.5, radius=0.4).inner[0]
    inside = {name: value.clone() for name, value in model.state_dict().items()}
    model.project()
    torch.testing.assert_close(model.state_dict(), inside)
    # Rows that are nearly equal give the largest norm.
    model.load_state_dict({"rows": 9 + torch.randn(16, 3) * 0.1, "head.weight": torch.randn(1, 16)})
    model.project()
    norms = model.units(model.rows, functional.normalize(torch.randn(5000, 2))).norm(dim=0)
    assert 1.4 < norms.max() <= 1.5 + 1e-5
    assert model.rows.norm(dim=1).max() <= 0.4 + 1e-5
    assert model.head.weight.abs().max().item() == pytest.approx(0.3)


@pytest.mark.parametrize("kind", ENERGIES)
def test_an_assessment_agrees_with_direct_sums(kind):
    data = SyntheticTask("classification", samples=40, test_samples=150).load()
    energy = kind(8)
    found = assess(energy, data.train, data.test, 1.0, draws=8)
    with torch.no_grad():
        x, y = data.test
        assert found.gap == pytest.approx(float(energy(x, y).mean() - energy(*data.train).mean()), abs=1e-6)
        every_pair = energy(x.repeat_interleave(150, 0), y.repeat(150))
    assert found.chance_energy == pytest.approx(float(every_pair.mean()), abs=float(every_pair.std()) / 75)
    assert found.bound.value < min(found.bound_upper.value, found.bound_without_diversity.value)
    assert found.bound.probability == pytest.approx(0.95 ** (3 if kind is ImplicitEnergy else 2))
    assert not found.violations


def test_an_assessment_names_data_outside_the_assumptions():
    x, y = SyntheticTask("regression", test_samples=100).load().test
    found = assess(SquaredEnergy(8), (x, y), (100 * x, 3 * y), 1.0, draws=2)
    assert {violation.assumption for violation in found.violations} == {"‖φ(x)‖ ≤ A", "ϑ² ≤ D A²", "|y| ≤ B"}
