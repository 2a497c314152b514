"""The patch features and the closed-form energy agree with direct computations and scikit-learn."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch.nn import functional

from ebmlab.continual import GatedPatchEnergy, QuadraticEnergy, TaskSplit, discriminant, patches
from ebmlab.continual.trunks import to_unit_range
from ebmlab.errors import InputError


def test_streamed_statistics_give_the_mahalanobis_distance(monkeypatch):
    monkeypatch.setattr(discriminant, "SCATTER_BAND", 4)
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=200)
    features = rng.normal(size=(200, 10)) @ rng.normal(size=(10, 10)) + labels[:, None] + 100
    model = discriminant.StreamingDiscriminant(10, 4, ridge=0.1)
    x = torch.tensor(features).float()
    for rows in torch.arange(200).split([1, 2, 90, 107]):
        model.update(x[rows], torch.tensor(labels)[rows])
    model.solve()
    peer = LinearDiscriminantAnalysis(store_covariance=True).fit(features, labels)
    covariance = peer.covariance_ + 0.1 * peer.covariance_.diagonal().mean() * np.eye(10)
    expected = cdist(features, peer.means_, "mahalanobis", VI=np.linalg.inv(covariance)) ** 2 / 2
    energies = model(x, torch.arange(4).expand(200, -1)).numpy()
    np.testing.assert_allclose(energies[:, :3] - energies[:, :1], expected - expected[:, :1], atol=1e-3)
    assert np.isposinf(energies[:, 3]).all()


@pytest.mark.parametrize(("channels", "size", "grid"), [(3, 5, 3), (1, 4, 2)])
def test_features_match_a_plain_computation_on_both_mirror_images(
    make_data, monkeypatch, channels, size, grid
):
    monkeypatch.setattr(patches, "CPU_RESPONSES", 2000)
    images = make_data(channels=channels).x_train[:7, :10]
    trunk = patches.PatchFeatures((channels, 10, 12), 6, size, grid, 0.5)
    trunk.fit(images, 0)

    def plain(x):
        cut = functional.unfold(x, size).unflatten(1, (channels, -1)).permute(0, 3, 2, 1).flatten(2)
        cut = (cut - cut.mean(2, True)) / (cut.var(2, False, True) + patches.CONTRAST_FLOOR).sqrt()
        responses = cut @ trunk.weight + trunk.bias
        return torch.cat([trunk.windows @ (sign * responses - 0.5).relu() for sign in (1, -1)], 1).sqrt()

    x = to_unit_range(images)
    torch.testing.assert_close(trunk(x), (plain(x) + plain(x.flip(3))).flatten(1), atol=1e-3, rtol=0)


def learned(data, progress=None):
    energy = QuadraticEnergy(data.image_shape, data.classes, filters=8)
    return energy, energy.learn(TaskSplit(data, 3), 0, progress)


def test_it_learns_every_task_and_reads_no_earlier_one(make_data):
    data = make_data(noise=20)
    energy, result = learned(data)
    assert result.final > 90
    spoiled = replace(data, x_train=data.x_train.clone())

    def wipe_finished_tasks(images_seen):
        spoiled.x_train[spoiled.y_train < images_seen // 20] = 0

    other, other_result = learned(spoiled, wipe_finished_tasks)
    assert not spoiled.x_train.any()
    assert other_result == result
    torch.testing.assert_close(other.state_dict(), energy.state_dict(), atol=0, rtol=0)
    with pytest.raises(InputError, match="already learned"):
        energy.learn(TaskSplit(data, 3), 0)


def test_both_energies_share_features_that_only_the_first_task_shapes(make_data):
    data = make_data()
    gated = GatedPatchEnergy(data.image_shape, data.classes, filters=8)
    gated.prepare(data.x_train[data.y_train < 2], 0)
    torch.testing.assert_close(learned(data)[0].trunk.state_dict(), gated.trunk.state_dict(), atol=0, rtol=0)


def test_blank_images_give_chance_and_no_error(make_data):
    data = make_data()
    _, result = learned(replace(data, x_train=data.x_train * 0, x_test=data.x_test * 0))
    assert result.final == pytest.approx(100 / 6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"filters": 10**6}, "the limit"),
        ({"patch_size": 13}, "from 2 to 12"),
        ({"filters": 2, "ridge": 0}, "ridge"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        QuadraticEnergy((3, 12, 12), 4, **settings)
