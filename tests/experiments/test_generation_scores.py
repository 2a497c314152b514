import math
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from ebmlab.data.images import ImageSet, to_pixels
from ebmlab.energies import MnistEnergy
from ebmlab.errors import InputError, plain_warnings
from ebmlab.metrics.distances import Moments
from ebmlab.metrics.extractors import load_extractor
from ebmlab.runs.config import compose, plain, search_path
from ebmlab.runs.execute import execute
from ebmlab.runs.ours.score import make_scoring
from ebmlab.sampling import Langevin
from ebmlab.sampling.native import library
from ebmlab.scoring.chains import Chains

COLOUR = np.random.default_rng(0).integers(256, size=(120, 10, 13, 3), dtype=np.uint8)
pytestmark = pytest.mark.filterwarnings("ignore:.*cannot fill")


class Slope(nn.Sequential):
    """E(x) = slope * sum(x) + 3."""

    def __init__(self, pixels, slope):
        super().__init__(nn.Flatten(), nn.Linear(pixels, 1), nn.Flatten(0))
        nn.init.constant_(self[1].weight, slope)
        nn.init.constant_(self[1].bias, 3.0)


def score(parts, energy, images=None):
    config, data, module = parts
    data = images or data
    module.energy, module.sizes["input_shape"] = energy, tuple(data.train.shape[1:])
    module.trained = {"buffer": data.train[:9], "selected_step": 0, "gradient_ratio": 0}
    return make_scoring(config).score(module, data, Path("cache"))


def test_a_constant_energy_costs_eight_bits_and_detects_nothing(plan, built):
    run = plan("evaluation.likelihood=true")
    scores = score(built("evaluation.likelihood=true"), Slope(784, 0))
    assert scores.metrics["bits_per_dimension"] == pytest.approx(8, abs=1e-9)
    assert scores.metrics["effective_sample_size"] == pytest.approx(4)
    assert {value for name, value in scores.metrics.items() if name.startswith("auroc")} == {0.5}
    assert scores.metrics["digits_present"] < 4
    assert (scores.metrics["rarest_digit_share"], scores.metrics["recall_digits"]) == (0, 0)
    assert not scores.caveats
    assert "optimistic" in run.metrics["bits_per_dimension"].unit


def test_the_likelihood_of_a_sloped_energy_matches_its_closed_form(built):
    changes = ("likelihood=true", "likelihood_chains=200", "likelihood_levels=40", "extractor=random_conv")
    dark = torch.from_numpy(COLOUR[:, None, :2, :2, 0] // 8)
    parts = built(*(f"evaluation.{change}" for change in changes))
    scores = score(parts, Slope(4, 2), ImageSet("dark", dark, dark, dark))
    # Each pixel's density is exp(-2x) / sinh(2), and its bin is 1/128 wide.
    nats = 2 * ((dark.numpy().mean() + 0.5) / 128 - 1) + math.log(math.sinh(2))
    assert scores.metrics["bits_per_dimension"] == pytest.approx(nats / math.log(2) + 7, abs=0.03)
    assert (scores.metrics["auroc_inverted"], scores.metrics["auroc_mirrored"]) == pytest.approx(
        (1, 0.5), abs=0.01
    )


def test_a_model_that_copies_scores_well_but_is_flagged(built, monkeypatch):
    parts = built("evaluation.samples=200")
    monkeypatch.setattr(Langevin, "__call__", lambda _, energy, x, noise: to_pixels(parts[1].train[: len(x)]))
    scores = score(parts, Slope(784, 0))
    assert scores.metrics["fid_digits"] == scores.metrics["fid_digits_floor"]
    assert scores.metrics["precision_digits"] == scores.details["real_images"]["precision_digits"] > 0.5
    assert (scores.metrics["copied_share"], scores.caveats) == (1, ["samples that copy training images"])
    shares = np.array(scores.details["digit_histogram"])
    assert scores.metrics["digits_present"] == (shares >= 0.02).sum() > 7
    picture = scores.pictures["nearest"].pixels
    np.testing.assert_array_equal(picture[:, :30], picture[:, 30:60])
    assert (picture[:, :30] != picture[:, 60:90]).any()


def test_the_floors_spread_is_over_disjoint_sets_of_real_images(built):
    parts = built("evaluation.floor_draws=3")
    data, extractor = parts[1], load_extractor("digits")
    reference = Moments.of(extractor(data.validation))
    floors = [reference.distance(Moments.of(extractor(data.train[i : i + 80]))) for i in (0, 80, 160)]
    metrics = score(parts, Slope(784, 0)).metrics
    found = [metrics["fid_digits_floor"], metrics["fid_digits_floor_sd"]]
    assert found == pytest.approx([np.mean(floors), np.std(floors, ddof=1)], rel=1e-3)
    with pytest.raises(InputError, match="floor_draws × samples"):
        built("evaluation.floor_draws=50")


def test_samples_that_are_all_alike_are_a_collapse(built):
    steep, flat = (score(built("evaluation.step_size=1000"), Slope(784, slope)) for slope in (1, 0))
    assert (bool(steep.collapsed), flat.collapsed) == (True, "")


def test_the_last_snapshot_scores_as_the_model_does(plan):
    run = plan("experiment.steps=4", "experiment.snapshots=2", "experiment.select=last")
    final = execute(run).metrics["fid_digits"]
    curve = np.load(run.folder.arrays(run.evaluation, "snapshots"))
    assert curve["share"].tolist() == [0.5, 1]
    assert curve["fid_digits"][0] != curve["fid_digits"][1] == final


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 1, 1), (3, 13, 44), (1, 12, 45)])
def test_the_energy_fits_any_image_and_the_kernel_serves_it(shape):
    energy, x = MnistEnergy(8, shape), torch.rand(3, *shape)
    assert energy(x).shape == (3,)
    if library.load():
        ends = (Langevin(2, 10.0, 0.0, backend=backend)(energy, x) for backend in ("native", "torch"))
        torch.testing.assert_close(*ends)


def test_a_users_colour_images_train_and_score_with_no_download(plan):
    np.savez("mine.npz", images=COLOUR)
    own = ("data=file", "data.path=mine.npz")
    run = plan("experiment.steps=2", base=own)
    record = execute(run)
    assert record.metrics.keys() == run.metrics.keys()
    assert (next(iter(record.metrics)), "digits_present" in record.metrics) == ("fid_random_conv", False)
    with pytest.raises(InputError, match=r"not 3×10×13\. Choose one of: random_conv"):
        plan("evaluation.extractor=digits", base=own)


def test_labelled_images_serve_with_their_last_tenth_held_out(plan, built):
    labels = np.arange(120) % 2
    np.savez("mine.npz", x_train=COLOUR[:100], y_train=labels[:100], x_test=COLOUR[100:], y_test=labels[100:])
    source = ("data._target_=ebmlab.data.LabelledImageFile", "+data.path=mine.npz", "+data.split_by=position")
    run = plan("experiment.steps=2", "evaluation.extractor=random_conv", *source)
    assert execute(run).metrics.keys() == run.metrics.keys()
    data = ImageSet.without_labels(built("evaluation.extractor=random_conv", *source)[1])
    for split, rows in (("train", slice(90)), ("validation", slice(90, 100)), ("test", slice(100, 120))):
        np.testing.assert_array_equal(getattr(data, split), COLOUR[rows].transpose(0, 3, 1, 2))


@pytest.mark.parametrize("data", ["cifar10", "cifar100"])
def test_cifar_needs_no_download_short_of_the_papers_budget(data):
    with search_path(None):
        configs = (plain(compose([f"data={data}", f"budget={budget}"])) for budget in ("quick", "paper"))
        extractors = [config["evaluation"]["extractor"] for config in configs]
    assert extractors == ["random_conv", "inception"]


def test_the_length_is_chosen_on_validation_images_and_a_drift_shows(built):
    config, _, module = built(
        "evaluation.extractor=random_conv", "evaluation.samples=80", "evaluation.step_choices=[2,5,9]"
    )
    # Chains of the default size darken by 0.1 a step, so they pass through every grey.
    module.energy, module.sizes["input_shape"] = Slope(64, 0.01), (1, 8, 8)
    source = Chains(Langevin(1, 10, 0.005, 0.03, (-1, 1)), torch.zeros(1, 8, 8), 7, torch.device("cpu"))
    early, middle = source.at_lengths(module.energy, 200, [2, 5], "real").values()
    module.trained = {"buffer": early, "selected_step": 0, "gradient_ratio": 0}
    for test in (early, middle):
        scores = make_scoring(config).score(module, ImageSet("greys", early, middle, test), Path("cache"))
        assert scores.metrics["chain_steps"] == 5
    distances = [scores.metrics[f"fid_random_conv_{multiple}x"] for multiple in (1, 3, 10)]
    assert 5 * distances[0] < distances[1] < distances[2]
    assert scores.arrays["lengths"]["steps"].tolist() == [2, 5, 9, 15, 50]


def test_a_warning_that_every_run_of_a_study_gives_is_shown_once(monkeypatch):
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    plain_warnings()
    lines = [warnings.formatwarning(RuntimeWarning(text), RuntimeWarning, "f.py", 1) for text in "aba"]
    assert lines == ["warning: a\n", "warning: b\n", ""]
