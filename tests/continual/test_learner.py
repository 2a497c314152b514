"""The learner resumes exactly, reads only the current task, and applies each method correctly."""

import io
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn

from ebmlab import continual
from ebmlab.continual import (
    AccuracyMatrix,
    BoundaryAgnostic,
    BoundaryAware,
    ContinualLearner,
    ConvClassifier,
    ExperienceReplay,
    FineTuning,
    GatedConvEnergy,
    GatedMlpEnergy,
    GatedPatchEnergy,
    JointTraining,
    LabelsTrick,
    MaskedEnergy,
    MlpClassifier,
    OneNegative,
    OnlineEwc,
    Pretraining,
    TaskSplit,
)
from ebmlab.continual.inputs import TaskInputs, accuracy_row
from ebmlab.continual.trunks import to_unit_range
from ebmlab.diversity import SpreadRegulariser
from ebmlab.errors import DivergenceError, InputError
from ebmlab.randomness import seeded

AWARE, AGNOSTIC = BoundaryAware(4, 8), BoundaryAgnostic(4, 8)
SIZES = {
    GatedConvEnergy: {"channels": 2, "width": 16},
    ConvClassifier: {"channels": 2, "width": 16},
    GatedMlpEnergy: {"width": 16},
    MlpClassifier: {"width": 32},
    MaskedEnergy: {"channels": 2, "width": 32, "drop": 0.5},
    GatedPatchEnergy: {"filters": 4, "width": 16},
}


def build(data, energy=GatedMlpEnergy, method=OneNegative, stream=AWARE, order="natural", **settings):
    """Return a learner for three tasks, with a tiny energy of the given class, and its optimiser."""
    energy_settings = dict(SIZES[energy])
    if "batch_norm" in settings:
        energy_settings["batch_norm"] = settings.pop("batch_norm")
    with seeded(0, "weights"):
        network = energy(data.image_shape, data.classes, **energy_settings)
    if energy is MaskedEnergy:
        network.load_trunk(Pretraining(data, 0, channels=2, width=4).state_dict())
    learner = ContinualLearner(network, method(), TaskSplit(data, 3, order), stream, 0, **settings)
    return learner, torch.optim.Adam(learner.trained_parameters(), 3e-3)


def train(learner, optimiser, start=0, stop=None):
    for step in range(start, learner.steps if stop is None else stop):
        optimiser.zero_grad()
        learner.loss(step)[0].backward()
        optimiser.step()
    return learner


def same(first, second):
    theirs = second.state_dict()
    return all(torch.equal(value, theirs[key]) for key, value in first.state_dict().items())


def interrupted(data, later_data, step, **settings):
    """Train on `data` until `step`, then resume from a checkpoint, with a new learner, on `later_data`."""
    learner, optimiser = build(data, **settings)
    train(learner, optimiser, stop=step)
    file = io.BytesIO()
    torch.save([learner.state_dict(), optimiser.state_dict()], file)
    file.seek(0)
    resumed = build(later_data, **settings)
    for part, state in zip(resumed, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    return train(*resumed, start=step)


def few_samples_ewc():
    return OnlineEwc(samples=3)


REPLAY_FREE = [
    {"energy": GatedConvEnergy, "augment": True, "beta": 1e-7},
    {"energy": GatedMlpEnergy, "stream": AGNOSTIC},
    {"energy": MaskedEnergy, "method": lambda: OneNegative("examples"), "stream": AGNOSTIC},
    {"energy": MaskedEnergy, "batch_norm": "training"},
    {"energy": GatedPatchEnergy},
    {"energy": MlpClassifier, "method": FineTuning},
    {"energy": MlpClassifier, "method": LabelsTrick},
    {"energy": ConvClassifier, "method": few_samples_ewc},
]
WITH_MEMORY = [
    {"energy": ConvClassifier, "method": lambda: ExperienceReplay(10), "augment": True},
    {"energy": MaskedEnergy, "method": lambda: ExperienceReplay(10), "stream": AGNOSTIC},
    {"energy": MaskedEnergy, "method": lambda: ExperienceReplay(10), "batch_norm": "training"},
    {"energy": MlpClassifier, "method": JointTraining},
]


@pytest.mark.parametrize("settings", REPLAY_FREE + WITH_MEMORY)
def test_a_resumed_run_is_bit_identical(make_data, settings):
    data = make_data()
    whole = train(*build(data, **settings))
    result = whole.finish()
    for step in 4, 6:
        resumed = interrupted(data, data, step, **settings)
        assert resumed.finish() == result
        assert same(resumed, whole)


def inverted(data, labels):
    """Invert the training images of some classes, so that any use of them changes the result."""
    spoiled = torch.isin(data.y_train, torch.tensor(labels))[:, None, None, None]
    return replace(data, x_train=torch.where(spoiled, 255 - data.x_train, data.x_train))


@pytest.mark.parametrize("settings", [*REPLAY_FREE, WITH_MEMORY[-1]])
def test_only_joint_training_reads_an_earlier_task(make_data, settings):
    data = make_data()
    whole = train(*build(data, **settings))
    spoiled = interrupted(data, inverted(data, [0, 1]), 5, **settings)
    whole.finish()
    spoiled.finish()
    assert same(whole, spoiled) == (settings.get("method") is not JointTraining)


@pytest.mark.parametrize("settings", REPLAY_FREE)
def test_a_later_task_is_not_read_early(make_data, settings):
    data = make_data()
    runs = [build(given, **settings) for given in (data, inverted(data, [4, 5]))]
    assert same(*(train(*run, stop=8) for run in runs))
    assert not same(*(train(*run, start=8) for run in runs))


def test_baselines_fall_between_the_floor_and_the_ceiling(make_data):
    def result(method):
        return train(*build(make_data(), MlpClassifier, method, BoundaryAware(40, 16))).finish()

    floor = result(FineTuning)
    assert floor.final < 45
    assert floor.forgetting > 80
    assert result(lambda: ExperienceReplay(30)).final > 85
    assert result(JointTraining).final > 95


def batch_of(learner, step):
    """Take a step's loss, and return the batch that the method was given."""
    with mock.patch.object(learner.method, "loss", wraps=learner.method.loss) as loss:
        learner.loss(step)
    return loss.call_args.args[1]


def test_the_regulariser_sees_the_true_labels_features(make_data):
    data, beta = make_data(), 1e-4
    plain, _ = build(data)
    regularised, _ = build(data, beta=beta)
    batch, energy = batch_of(plain, 0), plain.energy
    gates = 1 + nn.functional.normalize(energy.embedding(batch.labels))
    term = beta * SpreadRegulariser()((energy.layers[0](to_unit_range(batch.x).flatten(1)) * gates).relu())
    loss, report = plain.loss(0, diagnose=True)
    total, diagnosis = regularised.loss(0, diagnose=True)
    torch.testing.assert_close(total, loss + term)
    norms = [
        nn.utils.get_total_norm(torch.autograd.grad(part, plain.trained_parameters(), materialize_grads=True))
        for part in (term, loss)
    ]
    assert diagnosis["gradient_ratio"] == pytest.approx(float(norms[0] / norms[1]), rel=1e-4)
    assert report["gradient_ratio"] == 0


@pytest.mark.parametrize("energy", SIZES)
def test_diagnosing_changes_no_gradient(make_data, energy):
    gradients = []
    for diagnose in False, True:
        learner, _ = build(make_data(), energy, beta=1e-6)
        learner.loss(0, diagnose)[0].backward()
        gradients.append([weight.grad for weight in learner.trained_parameters()])
    assert all(map(torch.equal, *gradients))


@pytest.mark.parametrize("negatives", ["classes", "examples"])
def test_a_batch_of_one_class_gives_no_gradient(make_data, negatives):
    learner, _ = build(make_data(), method=lambda: OneNegative(negatives), stream=BoundaryAgnostic(4, 1))
    loss, _ = learner.loss(0)
    loss.backward()
    assert loss == 0
    assert not any(weight.grad.any() for weight in learner.trained_parameters())


def test_evaluation_matches_one_image_at_a_time_over_all_seen_classes(make_data):
    data = make_data()
    energy = nn.Sequential()
    energy.norm, energy.inner = nn.BatchNorm2d(3), build(data)[0].energy
    energy.forward = lambda x, labels: energy.inner(energy.norm(x), labels)
    row = accuracy_row(TaskInputs(TaskSplit(data, 3, [5, 0, 3, 1, 2, 4]), energy), 1)
    assert energy.training
    energy.eval()
    seen = torch.tensor([5, 0, 3, 1])
    guesses = torch.stack([seen[energy(to_unit_range(x[None]), seen[None]).argmin()] for x in data.x_test])
    right = (guesses == data.y_test).double()
    assert row == [100 * right[torch.isin(data.y_test, own)].mean() for own in seen.split(2)]


def test_summaries_of_an_accuracy_matrix():
    matrix = AccuracyMatrix([[80], [90, 70], [30, 60, 90]])
    assert matrix.curve == [80, 80, 60]
    assert (matrix.final, matrix.forgetting) == (60, 35)
    assert matrix.average == pytest.approx(220 / 3)
    assert AccuracyMatrix([[50]]).forgetting == 0


def test_weights_that_are_not_finite_give_no_score(make_data):
    learner = train(*build(make_data()))
    learner.energy.output.bias.data.fill_(torch.nan)
    with pytest.raises(DivergenceError, match="after task 3"):
        learner.finish()


def test_misuse_is_refused(make_data, monkeypatch):
    data = make_data()
    with pytest.raises(InputError, match="needs task boundaries"):
        build(data, method=OnlineEwc, stream=AGNOSTIC)
    learner, _ = build(data)
    with pytest.raises(InputError, match="still in task 1"):
        learner.finish()
    with pytest.raises(InputError, match="steps 0 to 11"):
        learner.loss(12)
    learner.load_state_dict(build(data, order="shuffled")[0].state_dict())
    with pytest.raises(InputError, match="another class order"):
        learner.loss(0)
    monkeypatch.setattr(continual.inputs, "MAX_CACHE_BYTES", 100)
    with pytest.raises(InputError, match="cached features"):
        build(data, MaskedEnergy)


def test_ewc_estimates_the_fisher_information_of_a_linear_softmax(make_data):
    data = make_data(classes=6, each=400, side=1, channels=1)
    energy = nn.Linear(1, 6)
    energy.forward = lambda x, labels: -(x.flatten(1) @ energy.weight.T + energy.bias).gather(1, labels)
    nn.init.zeros_(energy.weight)
    energy.bias.data = torch.tensor([0.3, 0.7, 1, 1, 1, 1]).log()
    method = OnlineEwc(strength=4, decay=0.5, samples=800)
    learner = ContinualLearner(energy, method, TaskSplit(data, 3), AWARE, 0)
    method.fisher.fill_(2)
    method.end_task(learner.inputs, 0, seed=0)
    # A logit's Fisher information is p(1 - p), and zero for a class that has not been seen.
    assert (method.fisher[6:] - 1).tolist() == pytest.approx([0.21, 0.21, 0, 0, 0, 0], abs=0.02)
    energy.bias.data[5] += 3
    batch = batch_of(learner, 0)
    penalty = method.loss(learner.inputs, batch)[0] - FineTuning().loss(learner.inputs, batch)[0]
    assert penalty.item() == pytest.approx(4 / 2 * 3**2)


def test_the_replay_memory_is_a_uniform_sample_of_the_stream(make_data):
    learner, _ = build(
        make_data(each=50), method=lambda: ExperienceReplay(600), stream=BoundaryAware(10, 100)
    )
    for step in range(learner.steps):
        batch = batch_of(learner, step)
    assert len(batch.labels) == 200
    assert learner.method.memory_labels.bincount().tolist() == pytest.approx([100] * 6, abs=25)


def test_moving_to_a_device_takes_no_float64_along(make_data):
    state = build(make_data())[0].to("meta").state_dict()
    assert {name for name, value in state.items() if not value.is_meta} == {"accuracies"}
    assert torch.float64 not in {value.dtype for value in state.values() if value.is_meta}
