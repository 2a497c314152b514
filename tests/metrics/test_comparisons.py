"""Metrics that compare sets of features or images agree with scikit-learn, brute force or closed forms."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import polynomial_kernel
from sklearn.neighbors import NearestNeighbors

from ebmlab.data.images import to_bytes, to_pixels
from ebmlab.data.mnist import BundledDigits, read_mnist
from ebmlab.errors import InputError
from ebmlab.metrics.distances import kernel_distance, nearest_neighbours, precision_recall
from ebmlab.metrics.images import (
    OUTLIERS,
    auroc,
    bits_per_dimension,
    check_copying,
    dequantise,
    digit_histogram,
)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("ebmlab.metrics.distances.BLOCK_ROWS", 7)


@pytest.fixture(scope="module")
def digits():
    """Return the bundled digits shuffled, because they are stored grouped by writer."""
    data = BundledDigits().load(None)
    images = torch.cat([data.train, data.validation, data.test])
    return images[torch.randperm(len(images), generator=torch.Generator().manual_seed(0))]


def two_sets(seed):
    rng = np.random.default_rng(seed)
    n, m, d = rng.integers(5, 60), rng.integers(5, 60), rng.integers(1, 9)
    return rng.normal(size=(n, d)), 0.5 + 1.5 * rng.normal(size=(m, d))


@pytest.mark.parametrize("seed", range(5))
def test_kid_equals_the_sums_over_scikit_learns_kernel(small_blocks, seed):
    a, b = two_sets(seed)
    within = [polynomial_kernel(x)[~np.eye(len(x), dtype=bool)].mean() for x in (a, b)]
    expected = sum(within) - 2 * polynomial_kernel(a, b).mean()
    assert kernel_distance(torch.tensor(a), b) == pytest.approx(expected, rel=1e-10)


def test_kid_pairs_no_shared_row_with_itself():
    rows = two_sets(0)[0]
    kernel, first, second = polynomial_kernel(rows), range(30), range(10, len(rows))

    def mean(left, right):
        return np.mean([kernel[i, j] for i in left for j in right if i != j])

    expected = mean(first, first) + mean(second, second) - 2 * mean(first, second)
    assert kernel_distance(rows[first], rows[second]) == pytest.approx(expected, rel=1e-9)


def test_kid_is_unbiased():
    """Its mean over every possible sample of two rows from each population is the populations' distance."""
    first, second = np.array([[0.0], [1.0]]), np.array([[-1.0], [3.0]])
    truth = sum(polynomial_kernel(x).mean() for x in (first, second))
    truth -= 2 * polynomial_kernel(first, second).mean()
    draws = itertools.product((0, 1), repeat=4)
    estimates = [kernel_distance(first[[i, j]], second[[k, n]]) for i, j, k, n in draws]
    assert np.mean(estimates) == pytest.approx(truth)


@pytest.mark.parametrize("seed", range(5))
def test_neighbours_equal_scikit_learns(small_blocks, seed):
    a, b = two_sets(seed)
    count = min(10, len(b))
    distances, rows = NearestNeighbors(n_neighbors=count).fit(b).kneighbors(a)
    ours = nearest_neighbours(torch.tensor(a), torch.tensor(b), 10)
    np.testing.assert_allclose(ours[0], distances)
    np.testing.assert_array_equal(ours[1], rows)


@pytest.mark.parametrize(("seed", "k"), [(0, 1), (1, 3), (2, 3), (3, 4)])
@pytest.mark.parametrize("ties", [False, True])
def test_precision_and_recall_equal_brute_force(small_blocks, seed, k, ties):
    a, b = (x.round() + 1e4 if ties else x for x in two_sets(seed))

    def inside(points, centres):
        return (cdist(points, centres) <= np.sort(cdist(centres, centres))[:, k]).any(1).mean()

    assert precision_recall(a, b, k) == (inside(a, b), inside(b, a))


def test_a_dropped_mode_costs_recall_and_a_false_one_precision():
    rng = np.random.default_rng(0)
    one, two = rng.normal(size=(400, 2)), rng.normal(size=(400, 2)) + 50 * (np.arange(400) % 2)[:, None]
    assert precision_recall(one, two) == pytest.approx((1, 0.5), abs=0.05)
    assert precision_recall(two, one) == pytest.approx((0.5, 1), abs=0.05)
    assert precision_recall(one[:1].repeat(9, 0), one) == (1, 1 / 400)


@pytest.mark.parametrize("metric", [kernel_distance, precision_recall])
@pytest.mark.parametrize(
    ("features", "cause"),
    [
        (np.ones((1, 3)), "n >="),
        (np.ones(9), "shape"),
        (np.ones((9, 2)), "differ"),
        ([[np.nan] * 3] * 9, "finite"),
    ],
)
def test_bad_features_are_refused(metric, features, cause):
    with pytest.raises(InputError, match=cause):
        metric(features, np.ones((9, 3)))


@pytest.mark.parametrize("seed", range(3))
def test_auroc_equals_scikit_learns_with_ties(seed):
    low, high = (x[:, 0].round() for x in two_sets(seed))
    truth = np.r_[np.zeros(len(low)), np.ones(len(high))]
    assert auroc(low, high) == pytest.approx(roc_auc_score(truth, np.r_[low, high]))
    with pytest.raises(InputError, match="NaN"):
        auroc(low, [np.nan])


def test_outliers_are_what_their_names_say():
    images = torch.arange(2 * 3 * 4 * 5, dtype=torch.uint8).view(2, 3, 4, 5)
    made = {name: make(images, torch.Generator().manual_seed(0)) for name, make in OUTLIERS.items()}
    for outliers in made.values():
        assert (outliers.shape, outliers.dtype) == (images.shape, torch.uint8)
        assert not torch.equal(outliers, images)
    assert torch.equal(made["upside_down"][:, :, 0], images[:, :, -1])
    assert torch.equal(made["mirrored"][..., 0], images[..., -1])
    assert torch.equal(made["scrambled"].flatten(2).sort().values, images.flatten(2))
    assert torch.equal(to_bytes(-to_pixels(images)), made["inverted"])


def test_a_copier_is_flagged_but_not_new_or_blurred_images(digits):
    train, held_out, new = digits[:1197], digits[1197:1497], digits[1497:]
    noise = torch.randn(new.shape, generator=torch.Generator().manual_seed(0))
    copies = to_bytes((to_pixels(train[:300]) + 0.05 * noise).clamp(-1, 1))
    found = check_copying(copies, held_out, train)
    assert (found.flagged, found.share, found.neighbours[:, 0].tolist()) == (True, 1, list(range(300)))
    distances = [cdist(x.flatten(1), train.flatten(1)).min(1).mean() for x in (copies, held_out)]
    assert found.distance_ratio == pytest.approx(distances[0] / distances[1], rel=1e-5)
    assert check_copying(torch.cat([copies[:30], new[30:]]), held_out, train).flagged

    honest = check_copying(new, held_out, train)
    assert not honest.flagged
    assert (honest.share, honest.distance_ratio) == pytest.approx((0.01, 1), abs=0.04)
    # Means of similar images are nearer to the training set than real images are, yet copy none.
    blurred = check_copying(train[honest.neighbours].float().mean(1), held_out, train)
    assert blurred.distance_ratio < 0.8
    assert not blurred.flagged


def test_duplicates_among_the_real_images_do_not_hide_a_copier(digits):
    train = torch.cat([digits[:500], digits[:5].repeat(12, 1, 1, 1)])
    found = check_copying(digits[:100], digits[480:580], train)
    assert (found.flagged, found.share, found.distance_ratio) == (True, 1, 0)
    assert found.held_out_share == pytest.approx(0.2, abs=0.02)
    with pytest.raises(InputError, match="one shape"):
        check_copying(digits[:9, :, :20], digits[:9], digits[:9])


def test_the_digit_histogram_follows_the_true_labels(real_data):
    images, labels = (array[:1500] for array in read_mnist(real_data("MNIST"))[2:])
    images, labels = torch.from_numpy(images[labels != 4])[:, None], labels[labels != 4]
    np.testing.assert_allclose(digit_histogram(images), np.bincount(labels) / len(labels), atol=0.006)
    with pytest.raises(InputError, match="uint8"):
        digit_histogram(images.float())


def test_a_dequantised_pixel_fills_its_own_bin():
    values = torch.arange(256, dtype=torch.uint8).repeat(200, 1)
    offsets = (dequantise(values, torch.Generator().manual_seed(0)).double() + 1) * 128 - values
    assert (offsets.min(), offsets.mean(), offsets.max()) == pytest.approx((0, 0.5, 1), abs=0.005)


def test_bits_per_dimension_in_closed_form():
    uniform = bits_per_dimension(torch.full((5,), 3.0), 784 * math.log(2) - 3, 784)
    assert uniform == pytest.approx(8, abs=1e-12)
    # This density is uniform on the lowest 16 of the 256 values of each pixel.
    assert bits_per_dimension(torch.zeros(5), 10 * math.log(2 * 16 / 256), 10) == pytest.approx(4, abs=1e-12)
