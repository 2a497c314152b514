"""Images, the plane and bounds on the pretend accelerator: no waits, and the same checks as on the CPU."""

import math
from functools import partial

import pytest
import torch
from scipy import stats

from ebmlab.accel.deferred_checks import current
from ebmlab.errors import DivergenceError
from ebmlab.randomness import stream
from ebmlab.runs.execute import execute
from ebmlab.sampling import ReplayBuffer

TOY = "experiment=toy experiment.steps=6 experiment.log_every=50 beta=1e-8"
BOUNDS = "experiment=bounds experiment.steps=8 experiment.log_every=50 beta=1e-6"
EXPERIMENTS = {
    "images": "data=digits energy.width=2 experiment.steps=5 experiment.log_every=50 sampler.steps=2 "
    "experiment.epoch_steps=2 experiment.snapshots=2 experiment.weight_averaging=0.9 beta=1e-8 "
    "experiment.spectral_norm=true",
    "resnet": "data=digits energy=resnet energy.width=1 energy.spectral_norm=true experiment.steps=5 "
    "experiment.log_every=50 sampler.steps=1 experiment.weight_averaging=0.9 beta=1e-8",
    "stable": "data=digits recipe=stable energy.width=2 experiment.steps=6 experiment.log_every=50 "
    "experiment.chains_from=0.2 loss.chains=2 experiment.buffer_size=2 beta=1e-8",
    "plane": f"{TOY} sampler.steps=2 experiment.batch_size=400 experiment.buffer_size=500",
    "mala": f"{TOY} sampler=mala sampler.steps=2 regulariser=repelling",
    "score matching": f"{TOY} loss=denoising_score_matching",
    "discrepancy": f"{TOY} loss=energy_discrepancy",
    "bounds": f"{BOUNDS} energy=joint_implicit data=synthetic_implicit",
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "resnet")) for name in EXPERIMENTS]
)
def test_nothing_waits_or_travels_between_logged_steps(watched, name):
    run = watched(EXPERIMENTS[name])
    assert len(run.steps) > 4
    # The projection takes float32 on mps.
    assert [event for event in run.unlogged if (name, event.kind) != ("bounds", "float64")] == []


@pytest.mark.device
@pytest.mark.filterwarnings("error:.*without a CUDA graph")
@pytest.mark.parametrize("name", EXPERIMENTS)
def test_cuda_itself_sees_no_wait_in_a_step(plan, hook, device, monkeypatch, name):
    if device.type != "cuda":
        pytest.skip("only CUDA reports its waits")
    monkeypatch.setattr("ebmlab.training.resume.CHECKPOINT_SECONDS", math.inf)
    hook.actions[2], hook.actions[3] = (partial(torch.cuda.set_sync_debug_mode, mode) for mode in (2, 0))
    try:
        record = execute(plan(*EXPERIMENTS[name].split(), hook.option, f"device={device}", base=()))
    finally:
        torch.cuda.set_sync_debug_mode(0)
    assert (record.status, record.message, hook.actions) == ("finished", "", {})


def test_training_that_needs_no_chains_matches_the_cpus(watched, monkeypatch):
    def with_the_same_numbers(generator, device):
        return torch.Generator(device).manual_seed(generator.initial_seed())

    monkeypatch.setattr("ebmlab.losses.on_device", with_the_same_numbers)
    for name in ("bounds", "score matching"):
        ours, plain = (watched(EXPERIMENTS[name], pretend=pretend).module for pretend in (True, False))
        torch.testing.assert_close(ours.energy.state_dict(), plain.energy.state_dict())
    assert list(ours.history["sketches"]) == list(range(7))
    torch.testing.assert_close(ours.history, plain.history)


SAVER = "+callbacks.saver._target_=pytorch_lightning.callbacks.ModelCheckpoint"
SAVER += " +callbacks.saver.every_n_train_steps=5 +callbacks.saver.save_weights_only="


@pytest.mark.parametrize(
    ("settings", "factor", "cause"),
    [
        (f"{TOY} sampler.steps=1", 1e6, "root mean square of the features"),
        (f"{BOUNDS} {SAVER}false", math.nan, "the weights are not finite"),
        (f"{BOUNDS} {SAVER}true", math.nan, "the weights are not finite"),
    ],
)
def test_a_runaway_is_dated_as_on_the_cpu_and_never_saved(
    watched, user_module, workspace, settings, factor, cause
):
    user_module(
        f"""
        from pytorch_lightning import Callback

        class Spoil(Callback):
            def on_train_batch_end(self, trainer, module, outputs, batch, step):
                if step == 2:
                    next(module.parameters()).detach().mul_(float("{factor}"))

            def on_train_batch_start(self, trainer, module, batch, step):
                Spoil.step = step
        """
    )
    import mine

    steps = []
    for pretend in (True, False):
        with pytest.raises(DivergenceError, match=cause) as caught:
            watched(settings, "+callbacks.spoil._target_=mine.Spoil", pretend=pretend)
        steps.append(caught.value.step or mine.Spoil.step)
        assert current.get() is None
    assert steps == [2 if math.isnan(factor) else 3] * 2
    assert not list(workspace.rglob("*.ckpt"))


def test_the_buffer_restarts_at_its_rate_and_draws_the_rest_evenly(accelerator):
    with accelerator() as gpu:
        buffer = ReplayBuffer((1,), capacity=4, restart_rate=0.25, initial=1).to(gpu.device)
        for first in (2, 5):
            buffer.add(torch.arange(first, first + 3.0, device=gpu.device)[:, None])
        gpu.events.clear()
        starts, again = (buffer.starts(8000, stream(0, "starts")) for _ in range(2))
        assert gpu.events == []
        starts, again, newest = starts.cpu()[:, 0], again.cpu()[:, 0], buffer.newest(9).cpu()
    assert torch.equal(starts, again)
    assert newest.flatten().tolist() == [7, 6, 5, 4]
    counts = [int((starts == value).sum()) for value in range(4, 8)] + [int((starts.abs() <= 1).sum())]
    assert stats.chisquare(counts, [1500] * 4 + [2000]).pvalue > 0.001
    assert stats.kstest(starts[starts <= 1], stats.uniform(-1, 2).cdf).pvalue > 0.001
