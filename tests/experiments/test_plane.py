import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from ebmlab.errors import InputError
from ebmlab.runs.execute import execute
from ebmlab.runs.ours.score import make_scoring
from ebmlab.store.records import read_curve
from ebmlab.training import checkpoints

TOY = ("experiment=toy",)


def score(built, energy, *overrides):
    config, data, module = built(*overrides, base=TOY)
    module.energy, module.trained = Known(lambda x: energy(x, data)), {"gradient_ratio": 0}
    return make_scoring(config).score(module, data, None)


class Known(nn.Module):
    """A given energy, with a layer to read features from."""

    def __init__(self, energy):
        super().__init__()
        self.energy, self.head = energy, nn.Linear(2, 1)

    def forward(self, x):
        return self.energy(x) + 0 * self.head(x)[:, 0]


def test_the_true_energy_scores_the_true_likelihood_and_the_floor(built):
    def truth(x, data):
        return 3 - torch.from_numpy(data.true_log_density(x.numpy()))

    scores = score(built, truth, "evaluation.grid=80", "data.held_out=2000")
    assert scores.metrics["likelihood_gap"] == pytest.approx(0, abs=1e-4)
    assert scores.metrics["js_distance"] == pytest.approx(scores.metrics["js_distance_floor"], abs=0.015)
    assert np.exp(-scores.arrays["energy"]["values"]).sum() * 0.1**2 == pytest.approx(1, abs=1e-4)


def test_a_users_points_are_scored_in_their_own_units(built):
    np.save("points.npy", np.random.default_rng(0).uniform([0, 5], [100, 7], (50, 2)))
    file = ("data=file", "data.path=points.npy", "data.box=[0,100,5,7]", "experiment.batch_size=8")
    scores = score(built, lambda x, _: 0 * x.sum(1), *file, "evaluation.ais_levels=2")
    for name in ("log_likelihood", "log_likelihood_ais"):
        assert scores.metrics[name] == pytest.approx(-math.log(200))
    assert scores.arrays["density"]["values"].mean() == pytest.approx(1 / 200)
    assert "likelihood_gap" not in scores.metrics


@pytest.mark.parametrize(("sharpness", "warned"), [(1, False), (300, True)])
def test_an_energy_too_sharp_for_the_grid_gets_a_note(built, sharpness, warned):
    scores = score(built, lambda x, _: sharpness * (x - 0.07).square().sum(1))
    assert any("too sharp" in note for note in scores.notes) == warned


@pytest.mark.parametrize(
    "choice",
    [
        "sampler=sgld",
        "sampler=mala",
        "sampler=hmc",
        "loss=denoising_score_matching",
        "loss=energy_discrepancy",
        "loss=energy_discrepancy experiment.spectral_norm=3",
    ],
)
@pytest.mark.slow
def test_each_choice_learns_more_than_a_flat_energy_knows(plan, choice):
    run = plan(
        *f"{choice} data=eight_gaussians experiment.steps=120 evaluation.chain_rounds=1".split(), base=TOY
    )
    record = execute(run)
    assert record.metrics.keys() == run.metrics.keys()
    assert record.metrics["log_likelihood"] > -math.log(64) + 0.2
    rates = read_curve(run.folder.curves, "acceptance_rate").values()
    assert bool(rates) == choice.endswith(("mala", "hmc"))
    assert all(0 < rate <= 1 for rate in rates)


def test_the_learning_rate_cools_down_linearly(built):
    module = built(base=TOY)[2]
    assert [module.rate_at(1, step) for step in range(8)] == [1, 1, 1, 1, 1, 0.75, 0.5, 0.25]


def test_a_placebo_starts_an_ulp_away_and_the_sketches_follow_the_distance(plan):
    runs = [plan(f"experiment.placebo={flag}", base=TOY) for flag in ("false", "true")]
    runs.append(plan("beta=1e-4", base=TOY))
    sketches, weights = [], []
    for run in runs:
        execute(run)
        sketches.append(np.load(run.folder.arrays(run.evaluation, "weights"))["sketch"])
        weights.append(
            torch.cat([w.flatten() for w in checkpoints.load(run.folder.model)["energy"].values()])
        )
    plain, placebo, regularised = sketches
    assert 2e-8 < np.linalg.norm(placebo[0] - plain[0]) / np.linalg.norm(plain[0]) < 2e-7
    assert (regularised[0] == plain[0]).all()
    exact = (weights[2] - weights[0]).norm().item()
    assert np.linalg.norm(regularised[-1] - plain[-1]) == pytest.approx(exact, rel=0.15)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("sampler=langevin", "use sampler=sgld"),
        ("data=mnist", "Choose one of: eight_gaussians"),
        ("evaluation.bandwidth=0.001", "between cells"),
        ("experiment.spectral_norm=-1", "spectral_norm must be positive"),
        ("data.train=20", "more than the 20 training examples"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(plan, override, cause):
    with pytest.raises(InputError, match=cause):
        plan(override, base=TOY)


@pytest.mark.parametrize(
    "choice", ["loss=denoising_score_matching", "loss=energy_discrepancy", "sampler=hmc"]
)
def test_the_same_choices_train_on_images(plan, choice):
    run = plan(choice, "experiment.spectral_norm=true", "energy.width=4", "experiment.steps=3")
    assert execute(run).status == "finished"
    assert list(read_curve(run.folder.curves, "energy_sampled")) == [0, 2]


def test_fitting_reads_only_training_points(built):
    _, points, module = built(base=TOY)
    for batch in module.datamodule(replace(points, test=None), {}).train_dataloader():
        assert all((points.train == point).all(1).any() for point in batch)
