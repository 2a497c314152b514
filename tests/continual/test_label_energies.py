"""The label energies have the published sizes, and their fast paths agree with plain PyTorch."""

import pytest
import torch
from torch.nn import functional

from ebmlab.continual import (
    ConvClassifier,
    GatedConvEnergy,
    GatedMlpEnergy,
    MaskedEnergy,
    MlpClassifier,
    PretrainedClassifier,
    Pretraining,
)
from ebmlab.errors import InputError

ENERGIES = [
    GatedConvEnergy,
    GatedMlpEnergy,
    MaskedEnergy,
    ConvClassifier,
    MlpClassifier,
    PretrainedClassifier,
]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 21)])
@pytest.mark.parametrize("kind", ENERGIES)
def test_an_energy_depends_only_on_its_own_image_and_label(kind, shape):
    energy = kind(shape, 7, width=40).train()
    x, labels = torch.rand(3, *shape), torch.randint(7, (3, 4))
    alone = [[energy(x[[row]], label.view(1, 1)).item() for label in labels[row]] for row in range(3)]
    together = energy(x, labels)
    torch.testing.assert_close(together, torch.tensor(alone))
    together.sum().backward()
    assert all(weight.grad.any() for weight in energy.parameters() if weight.requires_grad)


def test_default_sizes_are_the_published_ones():
    def matrices(energy):
        return [tuple(weight.shape[:2]) for weight in energy.parameters() if weight.ndim > 1]

    convolutions = [(32, 3), (32, 32), (64, 32), (64, 64)]
    assert matrices(GatedConvEnergy((3, 32, 32), 10)) == [*convolutions, (1024, 2304), (10, 1024), (1, 1024)]
    masked = MaskedEnergy((3, 32, 32), 100)
    convolutions = [(16, 3), (32, 16), (64, 32), (128, 64), (256, 128)]
    assert matrices(masked) == [*convolutions, (2000, 1024), (2000, 2000), (1, 2000)]
    assert masked.masks.float().mean().item() == pytest.approx(0.15, abs=0.005)
    assert matrices(GatedMlpEnergy((1, 28, 28), 10, depth=2)) == [(400, 784), (400, 400), (10, 400), (1, 400)]


@pytest.mark.parametrize("shape", [(3, 32, 32), (3, 19, 14)])
def test_the_gated_energy_matches_the_published_order_of_layers(shape):
    energy = GatedConvEnergy(shape, 10, channels=4, width=16).double()
    energy.trunk.chunk = 2
    x, labels = torch.rand(3, *shape).double(), torch.randint(10, (3, 2))
    hidden = energy.trunk.standardise(x)
    convolutions = [layer for layer in energy.modules() if isinstance(layer, torch.nn.Conv2d)]
    for first, second in convolutions[:2], convolutions[2:]:
        hidden = functional.max_pool2d(second(first(functional.pad(hidden, (1, 1, 1, 1))).relu()).relu(), 2)
    head = energy.head
    gated = head.hidden(hidden.flatten(1))[:, None] * head.embedding(labels).softmax(2) * 16
    expected = head.output(gated)[..., 0]
    actual = energy(x, labels)
    torch.testing.assert_close(actual, expected)
    weights = list(energy.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(value.sum(), weights) for value in (actual, expected)))


@pytest.mark.parametrize("drop", [0.3, 0.85, 0.99])
def test_sparse_masks_match_dense_ones(drop):
    energy = MaskedEnergy((3, 16, 16), 9, channels=1, width=30, drop=drop).double()
    features, labels = torch.randn(12, 16).double().requires_grad_(), torch.randint(9, (12, 3))

    def dense(labels):
        hidden = (energy.first(features)[:, None] * energy.masks[0, labels]).relu()
        return -energy.output((energy.second(hidden) * energy.masks[1, labels]).relu())[..., 0]

    values = energy.head(features, labels), dense(labels)
    torch.testing.assert_close(*values)
    weights = [features, *(weight for weight in energy.parameters() if weight.requires_grad)]
    torch.testing.assert_close(*(torch.autograd.grad(value.sin().sum(), weights) for value in values))
    shared = torch.tensor([8, 0, 3]).expand(12, -1)
    with torch.no_grad():
        torch.testing.assert_close(energy.head(features, shared), dense(shared))


def test_pretraining_learns_and_hands_over_its_trunk(make_data):
    data = make_data(side=16)
    model = Pretraining(data, 0, channels=2, width=32, batch_size=30, augment=False)
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(60):
        optimiser.zero_grad()
        model.loss(step).backward()
        optimiser.step()
    assert model.accuracy() > 80
    energy = MaskedEnergy(data.image_shape, 6, channels=2, width=8)
    with pytest.raises(InputError, match="needs a pretrained trunk"):
        energy.prepare(data.x_train, 0)
    energy.load_trunk(model.state_dict())
    torch.testing.assert_close(energy.trunk.state_dict(), model.trunk.state_dict())
    with pytest.raises(InputError, match="same channels"):
        MaskedEnergy(data.image_shape, 6, channels=3, width=8).load_trunk(model.state_dict())


@pytest.mark.parametrize(
    ("kind", "shape", "settings", "message"),
    [
        (GatedConvEnergy, (3, 8, 8), {}, "at least 10"),
        (GatedConvEnergy, (3, 224, 224), {}, "the limit"),
        (GatedMlpEnergy, (1, 8, 8), {"depth": 0}, "depth must be positive"),
        (MaskedEnergy, (3, 8, 8), {"drop": 1.0}, "drop must"),
    ],
)
def test_bad_sizes_are_refused(kind, shape, settings, message):
    with pytest.raises(InputError, match=message):
        kind(shape, 4, **settings)
