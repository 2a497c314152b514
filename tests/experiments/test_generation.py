import copy
from dataclasses import replace

import pytest
import torch

from ebmlab.energies import MnistEnergy
from ebmlab.experiments import Generation
from ebmlab.experiments.generation.learner import ContrastiveLearner
from ebmlab.experiments.generation.scoring import Scoring
from ebmlab.randomness import batch_indices, stream
from ebmlab.runs.config import compose, plain, search_path
from ebmlab.runs.driver import TrainingDriver
from ebmlab.runs.planning import load_data, make_setup
from ebmlab.runs.settings import Settings
from ebmlab.sampling import Langevin


def prepare(plan):
    settings = Settings.of(plan.config)
    setup = make_setup(settings, load_data(settings))
    return settings.experiment, setup, TrainingDriver(plan.folder, setup.seed, setup.device, len, bool)


def test_the_network_has_the_papers_shapes():
    energy, shapes = MnistEnergy(), []
    x = torch.zeros(1, 1, 28, 28)
    for layer in energy.trunk:
        x = layer(x)
        shapes += [tuple(x.shape[1:])] * isinstance(layer, torch.nn.SiLU)
    assert shapes == [(16, 16, 16), (32, 8, 8), (64, 4, 4), (64, 2, 2), (64,)]
    assert sum(parameter.numel() for parameter in energy.parameters()) == 76993


def test_budget_paper_is_the_protocol_and_standard_only_shortens_it():
    with search_path(None):
        paper, standard = (Settings.of(plain(compose([f"budget={name}"]))) for name in ("paper", "standard"))
    assert paper.experiment == Generation(
        name="mnist",
        steps=60 * 468,
        epoch_steps=468,
        batch_size=128,
        learning_rate=1e-4,
        adam_betas=(0, 0.999),
        decay=0.97,
        clip_norm=0.1,
        data_noise=0.005,
        buffer_size=8192,
        restart_rate=0.05,
        weight_averaging=0,
        select="validation",
    )
    assert replace(standard.experiment, steps=60 * 468) == paper.experiment
    assert paper.evaluation.build() == Scoring(
        "inception", steps=256, step_size=10, noise=0.005, grad_clip=0.03
    )
    for settings in (paper, standard):
        assert settings.build("sampler") == Langevin(60, 10, 0.005, 0.03, (-1, 1))
        assert settings.build("loss").alpha == 0.1
        assert not settings.build("data").stand_in


def test_training_equals_a_plain_loop_written_from_the_protocol(plan):
    changes = ["steps=5", "epoch_steps=2", "decay=0.5", "weight_averaging=0.6", "select=last"]
    experiment, setup, driver = prepare(plan("beta=1e-4", *(f"experiment.{change}" for change in changes)))
    learner = ContrastiveLearner(experiment, setup)
    energy, average, buffer = (copy.deepcopy(m) for m in (learner.energy, learner.energy, learner.buffer))
    optimiser = torch.optim.Adam(energy.parameters(), 1e-3, betas=(0.0, 0.999))
    schedule = torch.optim.lr_scheduler.StepLR(optimiser, 2, 0.5)
    for step in range(5):
        real = setup.data.train[batch_indices(1197, 16, 0, step)] / 255 * 2 - 1
        real = (real + 0.005 * torch.randn(real.shape, generator=stream(0, "data noise", step))).clamp(-1, 1)
        fake = learner.sampler(
            energy, buffer.starts(16, stream(0, "starts", step)), stream(0, "chains", step)
        )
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

    driver.train(learner)
    for ours, theirs in ((learner.energy, energy), (learner.selected, average)):
        difference = torch.cat(
            [(a - b).flatten() for a, b in zip(ours.parameters(), theirs.parameters(), strict=True)]
        )
        assert difference.abs().mean() < 1e-7  # one step moves a weight by about 1e-3


def test_the_epoch_with_the_widest_validation_gap_is_kept(plan, monkeypatch):
    experiment, setup, driver = prepare(plan("experiment.steps=6", "experiment.epoch_steps=2"))
    gaps, snapshots = iter([1.0, 3.0, 2.0]), []

    def gap(learner):
        snapshots.append(copy.deepcopy(learner.energy.state_dict()))
        return next(gaps)

    monkeypatch.setattr(ContrastiveLearner, "_validation_gap", gap)
    model = experiment.fit(setup, driver)
    assert model["selected_step"] == 4
    torch.testing.assert_close(model["energy"], snapshots[1], rtol=0, atol=0)


def test_fitting_reads_neither_test_images_nor_evaluation_settings(plan):
    experiment, setup, driver = prepare(plan())
    blind = replace(setup, data=replace(setup.data, test=None), evaluation=None)
    assert experiment.fit(blind, driver)["selected_step"] in (6, 12)


def test_runs_that_differ_only_in_beta_are_paired(plan):
    def weights(*overrides):
        experiment, setup, driver = prepare(plan(*overrides))
        return experiment.fit(setup, driver)["energy"]["head.weight"]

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
