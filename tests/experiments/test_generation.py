import copy
from dataclasses import replace

import pytest
import torch

from ebmlab.energies import MnistEnergy
from ebmlab.randomness import batch_indices, stream
from ebmlab.runs import CsvLogger
from ebmlab.runs.config import compose, plain, search_path
from ebmlab.runs.execute import execute
from ebmlab.runs.fit import Attempt
from ebmlab.runs.ours.fit import fit
from ebmlab.runs.settings import checked_config
from ebmlab.store.records import RunFolder, read_curve
from ebmlab.training import checkpoints


def test_the_network_has_the_papers_shapes():
    energy, shapes = MnistEnergy(), []
    x = torch.zeros(1, 1, 28, 28)
    for layer in energy.trunk:
        x = layer(x)
        shapes += [tuple(x.shape[1:])] * isinstance(layer, torch.nn.SiLU)
    assert shapes == [(16, 16, 16), (32, 8, 8), (64, 4, 4), (64, 2, 2), (64,)]
    assert sum(parameter.numel() for parameter in energy.parameters()) == 76993


def test_training_equals_a_plain_loop_written_from_the_protocol(plan, built):
    changes = ["steps=5", "epoch_steps=2", "decay=0.5", "weight_averaging=0.6", "select=last"]
    options = ["beta=1e-4", *(f"experiment.{change}" for change in changes)]
    _, images, module = built(*options)
    energy, average, buffer = (copy.deepcopy(m) for m in (module.energy, module.energy, module.buffer))
    optimiser = torch.optim.Adam(energy.parameters(), 1e-3, betas=(0.0, 0.999))
    schedule = torch.optim.lr_scheduler.StepLR(optimiser, 2, 0.5)
    for step in range(5):
        real = images.train[batch_indices(1197, 16, 0, step)] / 255 * 2 - 1
        real = (real + 0.005 * torch.randn(real.shape, generator=stream(0, "data noise", step))).clamp(-1, 1)
        fake = module.sampler(energy, buffer.starts(16, stream(0, "starts", step)), stream(0, "chains", step))
        buffer.add(fake)
        score_real, score_fake, features = -energy(real), -energy(fake), energy.trunk(real)
        loss = score_fake.mean() - score_real.mean() + 0.1 * (score_real**2 + score_fake**2).mean()
        loss -= 1e-4 * 128 / 16 * (features[:, :, None] - features[:, None]).square().sum()
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(energy.parameters(), 0.1)
        optimiser.step()
        schedule.step()
        for old, new in zip(average.parameters(), energy.parameters(), strict=True):
            old.data = 0.6 * old.data + 0.4 * new.data

    execute(run := plan(*options))
    ours = checkpoints.load(run.folder.model)["energy"]
    difference = torch.cat([(ours[name] - theirs).flatten() for name, theirs in average.named_parameters()])
    assert difference.abs().mean() < 1e-7  # one step moves a weight by about 1e-3


def test_budget_paper_is_the_protocol_and_standard_only_shortens_it():
    with search_path(None):
        paper, standard = (checked_config(plain(compose([f"budget={b}"]))) for b in ("paper", "standard"))
    protocol = {
        "experiment": {"steps": 60 * 468, "epoch_steps": 468, "batch_size": 128, "learning_rate": 1e-4}
        | {"adam_betas": [0, 0.999], "decay": 0.97, "clip_norm": 0.1, "data_noise": 0.005}
        | {"buffer_size": 8192, "restart_rate": 0.05, "weight_averaging": 0, "select": "validation"},
        "evaluation": {"extractor": "inception", "samples": 10000, "steps": 256, "step_size": 10},
        "sampler": {"steps": 60, "step_size": 10, "noise": 0.005, "grad_clip": 0.03, "bounds": [-1, 1]},
        "loss": {"alpha": 0.1},
        "data": {"stand_in": False},
    }
    assert all(values.items() <= paper[key].items() for key, values in protocol.items())
    standard["experiment"]["steps"], standard["evaluation"]["extractor"] = 60 * 468, "inception"
    assert standard | {"budget": "paper"} == paper


def test_the_epoch_with_the_widest_validation_gap_is_kept_and_no_test_image_is_read(built, workspace):
    changes = ("steps=8", "epoch_steps=2", "snapshots=4", "learning_rate=0.03")
    config, images, _ = built("energy.width=4", *(f"experiment.{change}" for change in changes))
    folder = RunFolder(workspace / "run")
    fit(
        config | {"evaluation": None},
        replace(images, test=images.test[:0]),
        Attempt(folder, CsvLogger(), workspace, {}, bool, bool),
    )
    model, gaps = checkpoints.load(folder.model), read_curve(folder.curves, "validation_gap")
    assert list(gaps) == [1, 3, 5, 7]
    assert 2 < model["selected_step"] == max(gaps, key=gaps.get) + 1 < 8
    torch.testing.assert_close(model["energy"], model["snapshots"][model["selected_step"]], rtol=0, atol=0)


@pytest.mark.slow
def test_runs_that_differ_only_in_beta_are_paired(plan):
    def weights(*overrides):
        execute(run := plan(*overrides))
        return checkpoints.load(run.folder.model)["energy"]["head.weight"]

    baseline = weights("beta=0")
    assert torch.equal(weights("beta=1e-30"), baseline)
    assert not torch.equal(weights("beta=1e-6"), baseline)
    assert (weights("seed=1") - baseline).abs().max() > 0.05


@pytest.mark.parametrize("size", [10, 12])
def test_an_epoch_has_no_repeats_and_drops_the_partial_batch(size):
    first, second = (
        torch.cat([batch_indices(size, 4, 0, size // 4 * e + i) for i in range(size // 4)]) for e in (0, 1)
    )
    assert len(first.unique()) == len(first) == size // 4 * 4
    assert not torch.equal(first, second)
