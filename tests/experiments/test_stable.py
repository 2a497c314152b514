"""recipe=stable, the scores of longer chains, and restoring a user's images."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

import ebmlab
from ebmlab.data.images import LabelledImages, to_bytes, to_pixels
from ebmlab.errors import InputError
from ebmlab.experiments.images import principal_components
from ebmlab.randomness import stream
from ebmlab.reports.figures import lengths
from ebmlab.reports.results import Results
from ebmlab.runs.execute import execute
from ebmlab.sampling import AnnealedLangevin, Langevin
from ebmlab.scoring.chains import Chains
from ebmlab.store.manifests import Manifest
from ebmlab.store.records import read_curve

STABLE, CPU = ("recipe=stable", "experiment.steps=4", "energy.width=2"), torch.device("cpu")
HALVES = torch.stack([torch.arange(64).view(1, 8, 8) // 8 % 2, torch.arange(64).view(1, 8, 8) % 2]) * 2.0 - 1
pytestmark = pytest.mark.filterwarnings("ignore:.*cannot fill")


def two_patterns(x):
    """The exact energy of rows or columns of stripes, blurred by 1."""
    return -(-(x[:, None] - HALVES).square().sum((2, 3, 4)) / 2).logsumexp(1)


def exact_chains():
    return Chains(AnnealedLangevin(12, 1, 1, annealing=12), HALVES.mean(0), 0, CPU)


def test_an_exact_energy_gives_both_patterns_at_every_length():
    drawn = exact_chains().at_lengths(two_patterns, 200, [120, 12], "test")
    assert list(drawn) == [12, 120]
    for images in drawn.values():
        shares = ((to_pixels(images)[:, None] - HALVES).abs().amax((2, 3, 4)) < 0.1).float().mean(0)
        assert shares.tolist() == pytest.approx([0.5, 0.5], abs=0.1)
    assert torch.equal(drawn[120], exact_chains().at_lengths(two_patterns, 200, [120], "test")[120])


def test_an_exact_energy_denoises_and_completes_the_right_pattern():
    clean = to_bytes(HALVES)
    noisy = to_bytes((HALVES + 0.6 * torch.randn(HALVES.shape, generator=torch.Generator())).clamp(-1, 1))
    assert torch.equal(exact_chains().denoise(two_patterns, noisy), clean)
    missing = torch.arange(64).view(8, 8) >= 40
    for image, other in (clean, clean.flip(0)):
        filled = exact_chains().inpaint(two_patterns, torch.where(missing, other, image), missing, 20)
        assert (filled[..., ~missing] == image[..., ~missing]).all()
        assert (filled == image).flatten(1).all(1).sum() >= 19


def test_chains_start_from_the_images_own_covariance():
    factors = torch.randn(3, 1, 4, 4, generator=stream(0, "factors")) / 10
    images = 0.2 + torch.tensordot(torch.randn(500, 3, generator=stream(0, "images")), factors, 1)
    still = AnnealedLangevin(1, 1e-8, 1e-3, annealing=1, first_blur=1e-3)
    chains = Chains(still, images.mean(0), 0, CPU, principal_components(images))
    drawn = to_pixels(chains.draw(lambda x: 0 * x.sum((1, 2, 3)), 5000))
    torch.testing.assert_close(drawn.flatten(1).T.cov(), images.flatten(1).T.cov(), atol=0.006, rtol=0)
    torch.testing.assert_close(drawn.mean(0), images.mean(0), atol=0.015, rtol=0)


def test_a_colour_run_keeps_its_gaussian_and_may_skip_long_chains(plan, small_files, command):
    settings = ("recipe=stable_colour", *STABLE[1:], "evaluation.long_samples=null")
    run = plan(*settings, "evaluation.step_choices=[3]", base=("data=file", "data.path=tints.npz"))
    metrics = execute(run).metrics
    assert metrics.keys() == run.metrics.keys()
    assert metrics["chain_steps"] == 3
    assert "fid_random_conv_10x" not in metrics
    assert "principal components" in command(f"sample {run.folder.path}").out
    assert "the mean image" in command(f"sample {run.folder.path} evaluation.start=mean").out


def test_only_chains_that_will_be_drawn_count_towards_the_size_limit(plan, monkeypatch):
    monkeypatch.setattr("ebmlab.data.images.MAX_BYTES", 200_000 * 28 * 28)
    settings = (*STABLE, "evaluation.samples=100000")
    plan(*settings, "evaluation.long_samples=null")
    with pytest.raises(InputError, match="a set of 300,000 samples"):
        plan(*settings, "evaluation.long_samples=100000")


def test_a_run_restores_a_users_images_and_samples_at_its_chosen_length(plan, command):
    run = plan(*STABLE, "evaluation.step_choices=[3]")
    assert execute(run).metrics.keys() == run.metrics.keys()
    assert list(read_curve(run.folder.curves, "energy_sampled", "step")) == [3]  # no chains at step 0
    path, model = run.folder.path, ebmlab.load(run.folder.path)
    assert "3 steps of size" in command(f"sample {path}").out
    assert "5 steps of size" in command(f"sample {path} evaluation.steps=5").out
    np.testing.assert_array_equal(model.sample(2), model.sample(2, steps=3))

    image = np.random.default_rng(0).integers(256, size=(28, 28), dtype=np.uint8)
    Image.fromarray(image).save("mine.png")
    Image.fromarray(np.arange(56)[:, None].repeat(56, 1) >= 28).save("lower.png")
    Image.new("L", (28, 28)).save("empty.png")
    assert command(f"sample {path} --denoise mine.png -o out").code == 0
    np.testing.assert_array_equal(np.load("out/denoised.npz")["images"], model.denoise("mine.png"))
    assert command(f"sample {path} --inpaint mine.png lower.png evaluation.samples=4 -o out").code == 0
    filled = np.load("out/inpainted.npz")["images"][..., 0]
    assert (filled[:, :14] == image[:14]).all()
    assert np.abs(filled[:, 14:] - 127.5).max() < 5  # untrained, it is a Gaussian around grey
    assert Image.open("out/inpainted.png").size == (60, 60)
    for words, message in (
        ("--inpaint mine.png empty.png", "must be white where"),
        ("--denoise absent.png", "does not exist"),
        ("--pixel-range 0 1", "is for the image"),
        ("evaluation.noise=0.1", "would ignore"),
    ):
        assert message in command(f"sample {path} {words}").err
    with pytest.raises(InputError, match="recipe=stable"):
        dataclasses.replace(exact_chains(), sampler=Langevin(1, 1, 0)).denoise(two_patterns, to_bytes(HALVES))


@pytest.mark.parametrize(
    "name", ["spread", "scale_free", "repelling", "decorrelation", "variance_covariance"]
)
def test_every_regulariser_acts_on_a_users_colour_images(plan, small_files, name):
    run = plan(*STABLE, f"regulariser={name}", "beta=1e-6", base=("data=file", "data.path=tints.npz"))
    assert execute(run).metrics["gradient_ratio"] > 0


def test_cifar10_is_ranked_in_grey(plan, monkeypatch):
    x, y = np.random.default_rng(0).integers(256, size=(6, 32, 32, 3), dtype=np.uint8), np.arange(6) % 2
    monkeypatch.setattr(
        "ebmlab.data.Cifar10.load", lambda *_: LabelledImages.from_arrays("", x, y, x[:4], y[:4])
    )
    run = plan("experiment.steps=2", "evaluation.ood=cifar10")
    (evaluation,) = execute(run).evaluations.values()
    assert any(note.startswith("auroc_cifar10 is for 4 images") for note in evaluation.notes)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("experiment.chains_from=0.5", "chains_from needs"),
        ("evaluation.annealing=3", "annealing and start need blur"),
        ("evaluation={start:gaussian,blur:3,noise:tied,grad_clip:null}", "needs sampler=annealed"),
        ("evaluation.step_choices=[0]", "must be positive"),
        ("recipe=stable loss.chains=17", "more than batch_size"),
        ("recipe=stable loss.blur=0.5", "run away"),
    ],
)
def test_settings_that_cannot_work_are_refused(plan, words, message):
    with pytest.raises(InputError, match=message):
        plan(*words.split())


@pytest.mark.slow
def test_the_figure_of_lengths_draws_the_scores_of_the_table(command):
    assert command("reproduce recipes budget=smoke data=digits logger=csv hydra/launcher=basic").code == 0
    results, figure = Results(Manifest.read(Path("runs/studies/recipes-smoke.json")), Path("runs")), Figure()
    rows = [row.name for row in results.study.rows]
    lengths(figure, results.study.figures[1], results, rows, ["FID"])
    for row, line in zip(rows, figure.axes[0].lines, strict=True):
        metrics, drawn = results.cells[row, "FID"][0].evaluation.metrics, dict(line.get_xydata())
        assert all(drawn[k * metrics["chain_steps"]] == metrics[f"fid_digits_{k}x"] for k in (1, 3, 10))
