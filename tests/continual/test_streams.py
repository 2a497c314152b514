"""Task splits, streams, negative labels and augmentation draw what their documentation says."""

import numpy as np
import pytest
import torch

from ebmlab.continual import BoundaryAgnostic, BoundaryAware, TaskSplit
from ebmlab.continual.augmentation import crop_and_flip, draw_crops
from ebmlab.continual.methods import draw_negatives, one_negative_loss
from ebmlab.errors import InputError
from ebmlab.randomness import stream


def test_an_aware_pass_shows_each_image_once_and_is_reshuffled():
    source = BoundaryAware(6, 4)
    passes = torch.cat([source.draw([9, 13], 0, step)[1] for step in range(6, 12)]).view(2, 12)
    assert [len(one.unique()) for one in passes] == [12, 12]
    assert not torch.equal(*passes)
    assert list(source.draw([9, 13], 0, 5)) == [0]


@pytest.mark.parametrize("length", [1, 3, 8, 10, 870])
def test_blended_weights_are_trapezoids_and_tasks_end_before_the_next_appears(length):
    source = BoundaryAgnostic(length)
    weights = torch.stack([source.weights(4, step) for step in range(4 * length)]).numpy()
    for task in range(4):
        corners = (task + np.array([-0.25, 0.25, 0.75, 1.25])) * length
        expected = np.interp(np.arange(4 * length), corners, [task == 0, 1, 1, task == 3])
        np.testing.assert_allclose(weights[:, task], expected, atol=1e-12)
    first_steps = (weights > 0).argmax(0).tolist()
    assert source.task_ends(4) == [*first_steps[1:], 4 * length]


def test_a_blended_batch_follows_the_weights_without_repeats():
    drawn = BoundaryAgnostic(8, 2000).draw([3000] * 3, seed=0, step=7)
    assert {task: len(rows.unique()) for task, rows in drawn.items()} == pytest.approx(
        {0: 1500, 1: 500}, abs=60
    )
    assert sum(len(rows.unique()) for rows in drawn.values()) == 2000


def test_class_order(make_data):
    data = make_data()
    assert TaskSplit(data, 3, seed=5).class_order == [0, 1, 2, 3, 4, 5]
    assert len({tuple(TaskSplit(data, 3, "shuffled", seed).class_order) for seed in (0, 0, 1)}) == 2
    split = TaskSplit(data, 2, [4, 2, 0, 5, 3, 1])
    assert data.y_train[split.train_rows[1]].unique().tolist() == [1, 3, 5]


@pytest.mark.parametrize(
    ("tasks", "order", "message"),
    [
        (4, "natural", "Choose one of: 1, 2, 3"),
        (6, "natural", "two or more"),
        (0, "natural", "do not divide"),
        (3, "random", "class_order"),
        (3, [0, 1, 2, 3, 4, 4], "class_order"),
    ],
)
def test_bad_splits_are_refused(make_data, tasks, order, message):
    with pytest.raises(InputError, match=message):
        TaskSplit(make_data(), tasks, order)


def test_negatives_are_uniform_over_the_other_entries_of_the_pool():
    drawn = draw_negatives(
        torch.zeros(4000, dtype=torch.int64), torch.tensor([0, 1, 2, 2, 2]), stream(0, "test")
    )
    assert drawn.min() == 1
    assert (drawn == 2).float().mean().item() == pytest.approx(0.75, abs=0.03)


def test_the_loss_is_the_papers():
    energies = torch.randn(5, 2, generator=stream(0, "test"))
    expected = (energies[:, 0] + (-energies).exp().sum(1).log()).mean()
    torch.testing.assert_close(one_negative_loss(energies, torch.tensor([[0, 1]] * 5)), expected)


@pytest.mark.parametrize("mode", ["constant", "symmetric"])
def test_augmentation_draws_every_padded_crop_and_nothing_else(mode):
    image = np.random.default_rng(0).integers(1, 256, (9, 11, 3), dtype=np.uint8)
    padded = np.pad(image, ((4, 4), (4, 4), (0, 0)), mode)
    crops = [padded[top : top + 9, left : left + 11] for top in range(9) for left in range(9)]
    batch = torch.from_numpy(image).expand(2000, -1, -1, -1)
    drawn = crop_and_flip(batch, draw_crops(2000, 0, 0), symmetric=mode == "symmetric").numpy()
    expected = {crop[:, ::direction].tobytes() for crop in crops for direction in (1, -1)}
    assert {crop.tobytes() for crop in drawn} == expected
