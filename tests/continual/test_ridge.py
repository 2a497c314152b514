"""The ridge that is chosen from the statistics agrees with cross-validation on the examples themselves."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import Ridge

from ebmlab.continual import QuadraticEnergy, TaskSplit
from ebmlab.continual.discriminant import StreamingDiscriminant
from ebmlab.continual.ridge import CANDIDATES, EXACT_FEATURES, THINNING, CrossValidation
from ebmlab.errors import InputError


def fitted(features, labels, ridge="auto"):
    model = StreamingDiscriminant(features.shape[1], labels.max() + 1, ridge)
    model.update(torch.tensor(features).float(), torch.tensor(labels))
    model.solve()
    return model


def accuracy(model, features, labels):
    energies = model(torch.tensor(features).float(), torch.arange(len(model.counts)).expand(len(labels), -1))
    return (energies.argmin(1).numpy() == labels).mean()


def errors_of(model):
    validation = CrossValidation(model.scatter / model.counts.sum(), model.means, model.counts)
    return [validation.error(ridge) for ridge in CANDIDATES]


def errors_on_the_examples(features, labels):
    """Cross-validate scikit-learn's ridge regression for each candidate, through its hat matrix."""
    examples, one_hot = len(labels), np.eye(labels.max() + 1)[labels]
    targets = one_hot / np.sqrt(one_hot.mean(0))
    mean_variance = np.square(features - one_hot @ np.linalg.pinv(one_hot) @ features).mean()
    errors = []
    for ridge in CANDIDATES:
        regression = Ridge(alpha=examples * ridge * mean_variance)
        hat = regression.fit(features, np.eye(examples)).predict(features)
        squared_error = np.square(targets - hat @ targets).sum() / examples
        freedom = hat.trace() / examples
        errors.append(squared_error / (1 - freedom) ** 2 if freedom <= 0.5 else np.inf)
    return errors


@pytest.mark.parametrize(("examples", "size"), [(200, 10), (40, 38), (25, 120)])
@pytest.mark.parametrize("seed", range(3))
def test_the_errors_are_those_of_a_ridge_regression_on_the_examples(examples, size, seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, size=examples, p=[0.5, 0.3, 0.2])
    features = (rng.normal(size=(examples, size)) + rng.normal(size=(3, size))[labels] / 2) * rng.random(size)
    features += 10
    model = fitted(features, labels)

    expected = errors_on_the_examples(features, labels)
    np.testing.assert_allclose(errors_of(model), expected, rtol=1e-3)
    assert expected[CANDIDATES.index(model.last_ridge)] == pytest.approx(min(expected), rel=1e-3)


@pytest.mark.parametrize("examples", [60, 300])
@pytest.mark.parametrize("guided_by", ["random features", "constants", "noise"])
def test_with_many_features_the_search_finds_the_best_candidate_whatever_its_first_guess(examples, guided_by):
    rng = np.random.default_rng(examples)
    pixels, labels = (array[:examples] for array in load_digits(return_X_y=True))
    features = (pixels @ rng.normal(size=(64, 2 * EXACT_FEATURES))).clip(min=0)
    if guided_by != "random features":
        guides = features[:, ::THINNING]
        guides[:] = rng.normal(size=guides.shape) if guided_by == "noise" else 1
    model = fitted(features, labels)

    expected = errors_on_the_examples(features, labels)
    chosen = CANDIDATES.index(model.last_ridge)
    assert errors_of(model)[chosen] == pytest.approx(expected[chosen], rel=0.03)
    assert expected[chosen] == pytest.approx(min(expected), rel=0.01)


@pytest.mark.parametrize("examples", [40, 80, 1000])
def test_it_classifies_new_digits_about_as_well_as_the_best_ridge_in_hindsight(examples):
    features, labels = load_digits(return_X_y=True)
    train, test = (features[:examples], labels[:examples]), (features[1000:], labels[1000:])
    in_hindsight = [accuracy(fitted(*train, ridge), *test) for ridge in CANDIDATES]
    assert max(in_hindsight) - min(in_hindsight) > 0.03
    assert accuracy(fitted(*train), *test) > max(in_hindsight) - 0.02


def test_the_chosen_ridge_gives_the_same_model_when_it_is_set():
    features, labels = load_digits(return_X_y=True)
    chosen = fitted(features, labels)
    again = fitted(features, labels, chosen.last_ridge)
    torch.testing.assert_close(again.state_dict(), chosen.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("examples", [4, 30, 2000])
def test_features_that_are_copies_of_one_another_can_be_solved(examples):
    labels = np.arange(examples) % 2
    features = np.outer(np.random.default_rng(0).normal(size=examples) + 20 * labels, np.ones(1000))
    assert accuracy(fitted(features, labels), features, labels) == 1


def test_neither_later_tasks_nor_test_images_affect_the_choice(make_data):
    def ridges(data):
        energy, chosen = QuadraticEnergy(data.image_shape, data.classes, filters=8), []
        energy.learn(TaskSplit(data, 3), 0, lambda _: chosen.append(energy.discriminant.last_ridge))
        return chosen

    data = make_data(noise=20)
    before = ridges(data)
    last_task = data.y_train >= 4
    generator = torch.Generator().manual_seed(0)
    data.x_train[last_task] = data.x_train[last_task].random_(256, generator=generator)
    data.x_test.zero_()
    after = ridges(data)
    assert after[:2] == before[:2]
    assert after[2] != before[2]


def test_another_word_than_auto_is_refused():
    with pytest.raises(InputError, match="ridge must be auto or a positive number, not 'best'"):
        QuadraticEnergy((3, 12, 12), 4, filters=2, ridge="best")
