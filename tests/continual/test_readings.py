"""Each alternative interpretation of the papers' protocol agrees with a plain PyTorch version of it."""

import copy

import pytest
import torch
from torch.nn import functional

from ebmlab.continual import (
    BoundaryAware,
    ContinualLearner,
    GatedConvEnergy,
    MaskedEnergy,
    OneNegative,
    Pretraining,
    TaskSplit,
)
from ebmlab.diversity import SpreadRegulariser
from ebmlab.errors import InputError
from ebmlab.randomness import seeded


def learner_of(energy, data, **settings):
    return ContinualLearner(energy, OneNegative(), TaskSplit(data, 3), BoundaryAware(4, 8), 0, **settings)


def test_batch_norm_in_training_mode_is_that_of_a_plain_loop(make_data):
    data = make_data(side=20)
    with seeded(0, "weights"):
        energy = MaskedEnergy(data.image_shape, 6, channels=2, width=32, drop=0.5, batch_norm="training")
    energy.load_trunk(Pretraining(data, 0, channels=2, width=4).state_dict())
    plain, learner = copy.deepcopy(energy), learner_of(energy, data)
    learner.try_energy()
    split, layers = learner.split, plain.trunk.layers

    def energies(images, labels):
        hidden = plain.first(layers(images.permute(0, 3, 1, 2) / 255))[:, None] * plain.masks[0, labels]
        return -plain.output((plain.second(hidden.relu()) * plain.masks[1, labels]).relu())[..., 0]

    weights = [*plain.first.parameters(), *plain.second.parameters(), *plain.output.parameters()]
    optimisers = [torch.optim.SGD(w, 0.5) for w in (learner.trained_parameters(), weights)]
    expected = []
    for step in range(learner.steps):
        ((task, positions),) = learner.draw(step).items()
        rows = split.train_rows[task][positions]
        layers.train()
        # Each task has the classes 2k and 2k + 1, so flipping the last bit gives the only negative.
        both = energies(data.x_train[rows], torch.stack([data.y_train[rows], data.y_train[rows] ^ 1], 1))
        losses = learner.loss(step)[0], functional.softplus(both[:, 0] - both[:, 1]).mean()
        torch.testing.assert_close(*losses)
        for loss, optimiser in zip(losses, optimisers, strict=True):
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        if step + 1 in learner.task_ends:
            layers.eval()
            right = energies(data.x_test, torch.arange(2 * task + 2)[None]).argmin(1) == data.y_test
            expected.append(
                [100 * int(right[rows].sum()) / len(rows) for rows in split.test_rows[: task + 1]]
            )
    assert learner.finish().rows == expected
    assert layers[2].num_batches_tracked == learner.steps
    torch.testing.assert_close(energy.state_dict(), plain.state_dict())


@pytest.mark.parametrize(("reading", "over_batch"), [("batch_sum", 128), ("batch_mean", 1)])
@pytest.mark.parametrize(("layer", "labels"), [(None, "own"), (None, "all"), ("head.before_gate", "own")])
def test_each_reading_adds_the_spread_of_its_own_features(make_data, layer, labels, reading, over_batch):
    data = make_data()
    with seeded(0, "weights"):
        energy = GatedConvEnergy(data.image_shape, 6, channels=2, width=16)
    settings = {"feature_layer": layer, "feature_labels": labels, "regulariser": SpreadRegulariser(reading)}
    learner = learner_of(energy, data, beta=0.1, **settings)
    batch, head = learner.batch(0), energy.head
    hidden = head.hidden(energy.trunk(batch.x.permute(0, 3, 1, 2) / 255))
    own, other = (hidden * head.embedding(y).softmax(1) * 16 for y in (batch.labels, batch.labels ^ 1))
    if layer is not None:
        features = [hidden]
    elif labels == "all":
        features = [own, other]
    else:
        features = [own]
    spread = sum((f[:, :, None] - f[:, None]).square().sum((1, 2)).mean() for f in features)
    expected = functional.softplus(head.output(own) - head.output(other)).mean() - 0.1 * over_batch * spread
    found = [
        (loss, *torch.autograd.grad(loss, learner.trained_parameters()))
        for loss in (learner.loss(0)[0], expected)
    ]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_a_mode_or_labels_that_do_not_exist_are_refused(make_data):
    data = make_data()
    with pytest.raises(InputError, match="evaluation or training"):
        MaskedEnergy(data.image_shape, 6, batch_norm="train")
    with pytest.raises(InputError, match="own or all"):
        learner_of(GatedConvEnergy(data.image_shape, 6, 2, 16), data, feature_labels="both")
