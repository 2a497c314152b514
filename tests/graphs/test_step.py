"""Table 2's step as a graph is bit-identical to the learner's own loss."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from ebmlab.accel import graphs
from ebmlab.continual import (
    BoundaryAgnostic,
    BoundaryAware,
    ContinualLearner,
    GatedConvEnergy,
    GatedMlpEnergy,
    MaskedEnergy,
    OneNegative,
    Pretraining,
    TaskSplit,
)
from ebmlab.continual.replayed import ReplayedLoss
from ebmlab.data.images import LabelledImages
from ebmlab.diversity import SpreadRegulariser
from ebmlab.errors import DivergenceError
from ebmlab.runs.execute import execute

pytestmark = pytest.mark.filterwarnings("error:.*without a CUDA graph")
SHAPE = (3, 16, 16)


@pytest.fixture(autouse=True)
def accelerator_paths(gpu, monkeypatch):
    """Make the energies take their code paths for a GPU, with deterministic kernels."""
    if gpu.device.type == "cpu":
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    torch.use_deterministic_algorithms(gpu.device.type == "cuda", warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def images():
    x, y = np.random.default_rng(0).integers(256, size=(80, 16, 16, 3), dtype=np.uint8), np.arange(80) % 4
    return LabelledImages.from_arrays("noise", x, y, x[:8], y[:8])


def learner_of(gpu, energy, images, stream=None, **options):
    stream = stream or BoundaryAware(5, 8)
    return ContinualLearner(energy, OneNegative(), TaskSplit(images, 2), stream, 0, **options).to(gpu.device)


def agree(gpu, energy, images, between=lambda learner, step: None, **options):
    """Train twins, one through the graph, and return the number of replays."""
    found = []
    for wrap in (ReplayedLoss, lambda learner: learner.loss):
        torch.manual_seed(0)
        learner = learner_of(gpu, copy.deepcopy(energy), images, **options)
        loss, optimiser, rows = wrap(learner), torch.optim.Adam(learner.trained_parameters(), 0.01), []
        for step in range(learner.steps):
            between(learner, step)
            value, diagnosis = loss(step, step % 5 == 0)
            optimiser.zero_grad()
            (value / 2).backward()
            optimiser.step()
            rows.append((value, diagnosis))
        found.append((rows, learner.state_dict()))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    return gpu.replays


@pytest.mark.parametrize("beta", [0, 1e-5])
@pytest.mark.parametrize("stream", [BoundaryAware(5, 8), BoundaryAgnostic(5, 8)], ids=["aware", "agnostic"])
@pytest.mark.parametrize("masked", [False, True])
def test_each_of_table_2s_steps_replays_from_one_graph(gpu, images, masked, stream, beta):
    energy = (MaskedEnergy if masked else GatedConvEnergy)(SHAPE, 4, channels=2, width=32)
    if masked:
        energy.load_trunk(Pretraining(images, seed=0, channels=2, width=8).state_dict())
    steps = stream.task_ends(2)[-1]
    unlogged = sum(step % 5 > 0 for step in range(steps))
    assert agree(gpu, energy, images, stream=stream, beta=beta, augment=not masked) == unlogged - 1
    assert gpu.records == 1


@pytest.mark.parametrize(
    "reading",
    [
        {"feature_labels": "all"},
        {"feature_layer": "head.before_gate"},
        {"regulariser": SpreadRegulariser("batch_mean")},
    ],
)
def test_the_other_readings_replay(gpu, images, reading):
    assert agree(gpu, GatedConvEnergy(SHAPE, 4, 2, 32), images, beta=1e-5, augment=True, **reading) == 7


def test_the_head_replays_after_a_trunk_that_follows_the_stream(gpu, images):
    energy = MaskedEnergy(SHAPE, 4, channels=2, width=32, batch_norm="training")
    energy.load_trunk(Pretraining(images, seed=0, channels=2, width=8).state_dict())
    assert (agree(gpu, energy, images, beta=1e-5), gpu.records) == (7, 1)


def test_a_changed_beta_or_replaced_weights_record_again(gpu, images):
    def change(learner, step):
        if step == 4:
            learner.beta = 1e-4
        if step == 8:
            learner.energy.output.weight.data = learner.energy.output.weight.data * 2

    agree(gpu, GatedMlpEnergy(SHAPE, 4, 8), images, change)
    assert gpu.records == 3


class Counting(GatedMlpEnergy):
    calls = 0

    def forward(self, x, labels):
        self.calls += 1
        return super().forward(x, labels) * (1 + self.calls // 7)


def test_a_users_code_and_random_layers_run_eagerly(gpu, images):
    noisy, hooked = GatedMlpEnergy(SHAPE, 4, 8), GatedMlpEnergy(SHAPE, 4, 8)
    noisy.layers[0] = nn.Sequential(noisy.layers[0], nn.Dropout())
    hooked.output.register_forward_hook(lambda *_: None)
    for energy in (Counting(SHAPE, 4, 8), noisy, hooked):
        assert agree(gpu, energy, images) == 0
    assert agree(gpu, GatedMlpEnergy(SHAPE, 4, 8), images, beta=1e-3, regulariser=torch.mean) == 0


def test_a_replayed_step_still_finds_a_runaway(gpu, images):
    loss = ReplayedLoss(learner := learner_of(gpu, GatedMlpEnergy(SHAPE, 4, 8), images, beta=1e-9))
    for step in range(3):
        loss(step)
    learner.energy.layers[0].bias.detach().fill_(1e5)
    with pytest.raises(DivergenceError, match="features"):
        loss(3)
    assert gpu.replays == 3


def test_a_run_has_the_result_that_it_has_without_graphs(gpu, plan, small_files, monkeypatch):
    words = "experiment=continual data=file data.path=tints.npz experiment.tasks=3 beta=1e-6"
    words += f" experiment.aware_steps=3 experiment.log_every=4 device={gpu.device}"
    ours, eager = (plan(*words.split(), f"runs_dir={folder}", base=()) for folder in "ab")
    assert (execute(ours).status, gpu.records) == ("finished", 1)
    monkeypatch.delitem(graphs.RECORDERS, gpu.device.type)
    execute(eager)
    models = [torch.load(run.folder.model, map_location="cpu")["energy"] for run in (ours, eager)]
    torch.testing.assert_close(*models, rtol=0, atol=0)
    assert ours.folder.curves.read_text() == eager.folder.curves.read_text()
