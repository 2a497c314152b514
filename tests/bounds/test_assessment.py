import copy
import re

import pytest
import torch
from torch import nn

from ebmlab.bounds import diversity_report
from ebmlab.energies import MnistEnergy
from ebmlab.errors import InputError
from ebmlab.randomness import seeded

NEGATIVE, BIAS = "the features are non-negative", "the head has no bias"
LINEAR = "the output is a linear function of the features"


@pytest.fixture(autouse=True)
def _seeded():
    with seeded(0, "test"):
        yield


def network(*after, outputs=1):
    return nn.Sequential(nn.Linear(3, 6), nn.ReLU(), nn.Linear(6, outputs, bias=False), *after)


def violated(report):
    return {violation.assumption for violation in report.violations}


def test_the_figures_match_a_calculation_by_hand():
    head = nn.Linear(2, 1, bias=False)
    head.weight.data = torch.tensor([[2.0, -1.0]])
    z = torch.arange(1.0, 102)
    report = diversity_report(head, torch.stack([z, 0 * z], 1), batch_size=7)
    assert (report.theta, report.theta_lower, report.feature_norm) == pytest.approx((6, 2, 101))
    assert report.constants.output_bound == pytest.approx(2 * (2 * 101**2 - 4) ** 0.5)
    assert report.lemma_share == 1
    assert "No assumption is violated" in str(report)


def test_the_lemma_is_seen_to_fail_on_negative_features():
    head = nn.Linear(2, 1, bias=False)
    head.weight.data = torch.tensor([[1.0, -1.0]])
    report = diversity_report(head, head.weight.detach().expand(100, 2))
    assert (report.lemma_share, violated(report)) == (0, {NEGATIVE})


def test_the_papers_mnist_network_violates_the_assumptions():
    report = diversity_report(MnistEnergy(), 2 * torch.rand(16, 1, 28, 28) - 1)
    assert (report.layer, report.width, violated(report)) == ("head", 64, {NEGATIVE, BIAS})
    assert re.search(r"do not apply.*non-negative, but \d+ of 1,024 are negative", str(report), re.DOTALL)


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        (lambda: network(outputs=4), {}, set()),
        (lambda: network(nn.Tanh()), {}, {LINEAR}),
        (network, {"layer": "1"}, {LINEAR, NEGATIVE}),
        (network, {"feature_norm": 1.0}, {"‖φ(x)‖ ≤ A"}),
        (network, {"feature_norm": 1e-3}, {"‖φ(x)‖ ≤ A", "ϑ² ≤ D A²"}),
        (network, {"task": "squared", "targets": torch.ones(200), "target_bound": 0.5}, {"|y| ≤ B"}),
        (network, {"task": "classification", "targets": torch.arange(200) % 2}, {"the labels are -1 and 1"}),
    ],
)
def test_each_violation_is_named(model, options, expected):
    report = diversity_report(model(), torch.randn(200, 3), **options)
    assert violated(report) == expected
    assert all(assumption in str(report) for assumption in expected)


def test_a_model_may_take_two_arguments_and_negate_its_head():
    class Joint(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = network()

        def forward(self, x, y):
            return -self.layers(torch.cat([x, y], 1))[:, 0]

    model, x = Joint(), torch.randn(80, 3)
    report = diversity_report(model, (x[:, :2], x[:, 2:]), batch_size=32)
    assert report.theta == pytest.approx(diversity_report(model.layers, x).theta)
    assert not report.violations


@pytest.mark.parametrize(("examples", "vacuous"), [(20, True), (2000, False)])
def test_the_bound_stops_being_vacuous_on_labels_in_order(examples, vacuous):
    head, labels = nn.Linear(2, 1, bias=False), (torch.arange(examples) < examples / 2).float()
    head.weight.data = torch.tensor([[1.0, -1.0]])
    inputs = torch.stack([labels, 1 - labels], 1)
    report = diversity_report(head, inputs, task="classification", targets=2 * labels - 1)
    assert report.vacuous == vacuous
    # The two features are ±1/2 about their mean, so the supremum is half-normal.
    assert report.rademacher == pytest.approx((2 / torch.pi / examples) ** 0.5 / 2, rel=0.25)


def test_the_model_is_left_as_it_was_found():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout().eval(), network())
    model(x := torch.randn(50, 3)).sum().backward()

    def state():
        modules = [(module.training, len(module._forward_pre_hooks)) for module in model.modules()]
        return modules, model.state_dict(), [p.grad for p in model.parameters()], torch.get_rng_state()

    before = copy.deepcopy(state())
    diversity_report(model, x)
    with pytest.raises(RuntimeError):
        diversity_report(model, x[:, :2])
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (torch.ones(0, 3), {}, "at least 1"),
        (torch.ones(4, 3).numpy(), {}, "must be a tensor"),
        (torch.full((4, 3), torch.nan), {}, "not all finite"),
        (torch.ones(4, 3), {"layer": "head"}, "Its layers: 0, 1, 2"),
        (torch.ones(4, 3), {"task": "squared"}, "together"),
        (torch.ones(4, 3), {"task": "hinge", "targets": torch.ones(4)}, "squared, absolute"),
        (torch.ones(4, 3), {"task": "squared", "targets": torch.ones(5)}, "one for each example"),
        (torch.ones(4, 3), {"feature_norm": 0}, "feature_norm must be positive"),
    ],
)
def test_bad_input_is_refused(inputs, options, message):
    with pytest.raises(InputError, match=message):
        diversity_report(network(), inputs, **options)
