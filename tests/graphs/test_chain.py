"""Whatever an energy does, and however it changes, the backends `auto` and `torch` are bit-identical."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

from ebmlab.accel.graphs import Graphs
from ebmlab.energies import MlpEnergy, MnistEnergy, ResidualEnergy, spectrally_normalise
from ebmlab.errors import InputError
from ebmlab.runs.execute import execute
from ebmlab.sampling import Langevin, langevin

pytestmark = pytest.mark.filterwarnings("error:.*without a CUDA graph")
SAMPLER = Langevin(4, 0.5, "tied", 0.2, (-1, 1), walls="reflect", schedule="geometric")


class Energy(nn.Module):
    """An energy with a stack of layers, and a skip connection through the function `extra`."""

    def __init__(self, *layers, extra=lambda self, x: x):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 8), *layers, nn.Tanh(), nn.Linear(8, 3))
        self.extra, self.scale, self.calls = extra, 1.0, 0

    def forward(self, x):
        return self.scale * (self.extra(self, x) + self.layers(x)).square().sum(1)


def agree(gpu, energy, sampler=SAMPLER, shape=(5, 3), twin=None, calls=3):
    """Assert that the sampler agrees with the eager backend, and return the number of replays.

    If sampling changes the energy, pass a copy as `twin`, which then takes the eager calls.
    """
    before, pairs = gpu.replays, []
    for seed in range(calls):
        x, pair = torch.rand(shape, device=gpu.device), []
        for chosen, model in ((sampler, energy), (replace(sampler, backend="torch"), twin or energy)):
            torch.manual_seed(seed)
            pair.append(chosen(model, x, torch.Generator().manual_seed(seed)))
        pairs.append(pair)
    for ours, eager in pairs:  # compared at the end, in case a replay overwrites an earlier result
        assert torch.equal(ours, eager)
        assert not ours.requires_grad
    return gpu.replays - before


SERVED = {
    "mnist": (lambda: MnistEnergy(4), (2, 1, 28, 28)),
    "colour": (lambda: MnistEnergy(4, (3, 8, 8)), (2, 3, 8, 8)),
    "spectral norm": (lambda: spectrally_normalise(MlpEnergy((3,), 8), 2), (5, 3)),
    "residual": (lambda: ResidualEnergy((3, 5, 6), 2, spectral_norm=True), (2, 3, 5, 6)),
    "batch norm and dropout": (lambda: Energy(nn.BatchNorm1d(8), nn.Dropout()), (5, 3)),
    "in place": (lambda: Energy(nn.ReLU(inplace=True)), (5, 3)),
}


@pytest.mark.parametrize("name", SERVED)
def test_the_whole_chain_is_one_graph(gpu, name):
    make, shape = SERVED[name]
    energy = make().to(gpu.device).eval()
    assert SAMPLER.backend_for(energy, torch.zeros(shape, device=gpu.device)) == "graph"
    assert (agree(gpu, energy, shape=shape, calls=4), gpu.records) == (3, 1)
    assert all(weights.grad is None for weights in energy.parameters())


CHANGES = {
    "new parameter": lambda e: setattr(e.layers[0], "weight", nn.Parameter(e.layers[0].weight * 2)),
    "new data": lambda e: setattr(e.layers[0].weight, "data", e.layers[0].weight.data * 2),
    "new layer": lambda e: e.layers.__setitem__(1, nn.Softplus()),
    "attribute": lambda e: setattr(e, "scale", 0.1),
    "new code": lambda e: setattr(e, "extra", lambda _, x: x.sin()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_weights_may_change_in_place_and_any_other_change_records_again(gpu, name):
    energy = Energy().to(gpu.device)
    agree(gpu, energy)
    energy.load_state_dict(Energy().state_dict())
    assert (agree(gpu, energy), gpu.records) == (3, 1)
    CHANGES[name](energy)
    assert (agree(gpu, energy), gpu.records) == (2, 2)


def test_it_follows_a_closure_the_batch_and_the_samplers_settings(gpu):
    centres = [torch.rand(3, device=gpu.device) for _ in range(2)]
    for centre in centres:
        assert agree(gpu, lambda x, centre=centre: (x - centre).square().sum(1)) == 2
    energy = Energy().to(gpu.device)
    for change in ({}, {"steps": 3}, {"noise": 0.1}, {"grad_clip": 0.1}, {"final_share": 0.5}):
        assert agree(gpu, energy, replace(SAMPLER, **change)) == 2
    assert agree(gpu, energy, shape=(6, 3)) == 2
    assert agree(gpu, energy) == 2  # its first graph has made way for later ones


def count(self, x):
    self.calls += 1
    return x * self.calls


def forgiving(self, x):
    try:
        return x * x.sum().item()
    except RuntimeError:
        return x


REFUSED = {
    "dropout": lambda: Energy(nn.Dropout()),
    "batch norm": lambda: Energy(nn.BatchNorm1d(8)),
    "instance norm": lambda: Energy(
        nn.Unflatten(1, (2, 4)), nn.InstanceNorm1d(2, track_running_stats=True), nn.Flatten()
    ),
    "power iteration": lambda: spectrally_normalise(Energy()),
    "branch": lambda: Energy(extra=lambda _, x: x if x.sum() > 7 else -x),
    "mask": lambda: Energy(extra=lambda _, x: x + x[x > 0.5].sum()),
    "python data": lambda: Energy(extra=lambda _, x: x * torch.tensor([1.0, 2, 3], device=x.device)),
    "counter": lambda: Energy(extra=count),
    "caught": lambda: Energy(extra=forgiving),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_replay_runs_eagerly_and_is_not_disturbed(gpu, name):
    energy = REFUSED[name]().to(gpu.device)
    twin = copy.deepcopy(energy)
    assert SAMPLER.backend_for(energy, torch.zeros(5, 3, device=gpu.device)) == "torch"
    assert (agree(gpu, energy, twin=twin), gpu.records) == (0, 0)
    torch.testing.assert_close(energy.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_a_later_mode_or_hook_is_obeyed(gpu):
    energy, calls = Energy(nn.Dropout()).to(gpu.device), []
    assert [agree(gpu, energy.train(mode)) for mode in (False, True, False)] == [2, 0, 3]
    energy.layers.register_forward_hook(lambda *_: calls.append(1))
    assert (agree(gpu, energy, calls=1), len(calls)) == (0, 2 * SAMPLER.steps)


def test_under_autocast_it_casts_the_current_weights(gpu):
    energy = Energy().to(gpu.device)
    agree(gpu, energy)
    for replays in (2, 3):
        energy.load_state_dict(Energy().state_dict())
        with torch.autocast(gpu.device.type):
            assert agree(gpu, energy) == replays
            assert torch.is_autocast_cache_enabled()


def test_a_graph_serves_in_and_out_of_inference_mode(gpu):
    energy = Energy().to(gpu.device)
    for mode, replays in ((torch.inference_mode, 2), (torch.enable_grad, 3), (torch.no_grad, 3)):
        with mode():
            assert agree(gpu, energy) == replays


def test_a_long_chain_replays_in_pieces_that_share_a_graph(gpu, monkeypatch):
    monkeypatch.setattr(langevin, "MAX_GRAPH_NOISE_BYTES", 3 * 5 * 3 * 4)
    sampler, energy = replace(SAMPLER, steps=11, schedule="constant"), Energy().to(gpu.device)
    assert (agree(gpu, energy, sampler), gpu.records) == (8 + 2, 2)
    assert agree(gpu, energy, replace(sampler, schedule="linear")) == 2 * 4


def test_odd_input_is_as_in_eager(gpu):
    energy = Energy().to(gpu.device)
    assert agree(gpu, energy, replace(SAMPLER, steps=0)) == 0
    assert SAMPLER(energy, torch.zeros(0, 3, device=gpu.device)).shape == (0, 3)
    with pytest.raises(InputError, match="one number a row"):
        SAMPLER(lambda x: x, torch.zeros(5, 3, device=gpu.device))


@pytest.mark.parametrize("fault", ["other numbers", "a wait", "an error"])
def test_a_bad_recording_is_dropped_for_good_and_the_process_goes_on(gpu, fault):
    graphs, x, calls = Graphs("it"), torch.ones(3, device=gpu.device), []

    def work(x):
        calls.append(x is given)
        # The warm-up passes, so that on a GPU it is the capture itself that fails.
        if x is given or (x.is_cuda and not torch.cuda.is_current_stream_capturing()):
            return [2 * x]
        if fault == "other numbers":
            return [3 * x]
        if fault == "a wait":
            return [x * x.sum().item()]
        raise ZeroDivisionError("the work fails only while it is recorded")

    given = x
    with pytest.warns(RuntimeWarning, match="without a CUDA graph") as caught:
        results = [graphs.run("key", work, x)[0].tolist() for _ in range(4)]
    assert (results, gpu.records, sum(calls)) == ([[2, 2, 2]] * 4, 1, 4)
    assert sum(warning.category is RuntimeWarning for warning in caught) == 1
    assert torch.rand(3, device=gpu.device).isfinite().all()
    assert agree(gpu, Energy().to(gpu.device)) == 2


def test_state_that_shows_only_later_in_a_chain_fails_the_check(gpu):
    calls = []

    def energy(x):
        calls.append(1)
        return x.square().sum(1) * (1 if len(calls) <= 2 * (1 + SAMPLER.steps) else -1)

    x = torch.rand(5, 3, device=gpu.device)
    first = SAMPLER(energy, x, torch.Generator().manual_seed(0))
    with pytest.warns(RuntimeWarning, match="other numbers"):
        assert torch.equal(SAMPLER(energy, x, torch.Generator().manual_seed(0)), first)
    calls.clear()
    assert SAMPLER.backend_for(energy, x) == "torch"


def test_a_run_has_the_result_of_the_eager_backend(gpu, plan):
    words = f"energy.width=2 experiment.steps=5 beta=1e-8 experiment.spectral_norm=true device={gpu.device}"
    ours, eager = (plan(*words.split(), f"sampler.backend={b}", f"runs_dir={b}") for b in ("auto", "torch"))
    assert [execute(run).provenance.backend for run in (ours, eager)] == ["graph", "torch"]
    assert gpu.replays >= 4
    models = [torch.load(run.folder.model, map_location="cpu")["energy"] for run in (ours, eager)]
    torch.testing.assert_close(*models, rtol=0, atol=0)
    assert ours.folder.read().metrics == eager.folder.read().metrics
