"""Class-conditional image energies: their data, training, samples and predictions."""

import csv
import io
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits

import ebmlab
from ebmlab.data import BundledDigits, LabelledImageFile, LabelledImages, LabelledImageSet, Mnist
from ebmlab.data.images import to_bytes
from ebmlab.data.splits import hash_image
from ebmlab.errors import InputError
from ebmlab.experiments.classes import shifted
from ebmlab.metrics.images import read_digits
from ebmlab.randomness import seeded, stream
from ebmlab.runs.execute import execute
from ebmlab.sampling import AnnealedLangevin, Langevin
from ebmlab.scoring.chains import Chains
from ebmlab.unet import UNetEnergy

TINY = ("experiment=classes", "experiment.steps=4", "energy.width=2", "evaluation.long_samples=null")
FOLDERS = ("data=file", "data.path=shapes", "data.size=8")
NAMES = ["bars", "cafe\u0301", "stripes"]  # The accent is a character of its own, as macOS may store it.
PIXELS = torch.arange(64).view(1, 8, 8)
PATTERNS = torch.stack([PIXELS % 2, PIXELS // 32, PIXELS // 8 % 2]) * 1.6 - 0.8
pytestmark = pytest.mark.filterwarnings("ignore:.*cannot fill")


@pytest.fixture
def shapes(workspace):
    """Write a folder for each of three grey patterns, with 60, 30 and 30 noisy copies."""
    generator = stream(0, "shapes")
    for name, pattern, count in zip(NAMES, PATTERNS, (60, 30, 30), strict=True):
        (workspace / "shapes" / name).mkdir(parents=True)
        for i in range(count):
            pixels = to_bytes(pattern + 0.3 * torch.rand(8, 8, generator=generator) - 0.15)
            Image.fromarray(pixels[0].numpy()).save(workspace / f"shapes/{name}/{i}.png")


def nearest_pattern(images):
    pixels = torch.as_tensor(images).reshape(-1, 1, 64) / 127.5 - 1
    return (pixels - PATTERNS.view(3, 64)).square().sum(2).argmin(1)


def test_a_run_on_class_folders_draws_and_recognises_each_class(plan, command, shapes):
    settings = ("experiment.steps=100", "experiment.epoch_steps=100", "experiment.weight_averaging=0")
    run = plan(*TINY, *settings, "energy.width=4", "experiment.learning_rate=0.02", base=FOLDERS)
    metrics = execute(run).metrics
    assert metrics["accuracy"] == 100
    assert metrics["own_agreement"] > 95
    assert "digit_agreement" not in metrics
    path, model = run.folder.path, ebmlab.load(run.folder.path)
    assert (model.class_names, model.image_shape) == (NAMES, (1, 8, 8))

    assert command(f"sample {path} --label stripes -o one").code == 0
    one = np.load("one/samples.npz")
    assert set(one["labels"]) == {"stripes"}
    assert (nearest_pattern(one["images"]) == 2).sum() >= 62
    np.testing.assert_array_equal(one["images"], model.sample(64, "stripes"))
    assert (nearest_pattern(model.sample(20, "caf\u00e9")) == 1).sum() >= 19
    shares = nearest_pattern(model.sample(400)).bincount() / 400
    assert shares.tolist() == pytest.approx([0.5, 0.25, 0.25], abs=0.08)

    # Without a label, the picture has ten samples in a row for each class.
    assert command(f"sample {path} -o all").code == 0
    cells = np.array(Image.open("all/samples.png"))[..., 0].reshape(3, 10, 10, 10)[:, 1:9, :, 1:9]
    assert (nearest_pattern(cells.transpose(0, 2, 1, 3)) == torch.arange(30) // 10).sum() >= 29
    assert command(f"sample {path} evaluation.samples=4 evaluation.guidance=0 -o few").code == 0
    assert list(np.load("few/samples.npz")["labels"]) == [*NAMES, "bars"]
    assert Image.open("few/samples.png").size == (20, 30)

    rows = list(csv.DictReader(io.StringIO(command(f"predict {path} shapes --scores").out)))
    assert [row["class"] for row in rows] == [Path(row["image"]).parent.name for row in rows]
    assert [row["class"] for row in rows] == list(model.predict("shapes"))
    probabilities = [[float(row[f"p({name})"]) for name in NAMES] for row in rows]
    np.testing.assert_allclose(probabilities, model.predict_proba("shapes"), atol=1e-5)
    energies = [float(row["energy"]) for row in rows]
    np.testing.assert_allclose(energies, model.energy("shapes"), atol=1e-4)
    noise = np.random.default_rng(0).integers(256, size=(20, 8, 8), dtype=np.uint8)
    assert model.energy(noise).min() > max(energies)

    assert list(nearest_pattern(model.denoise(to_bytes(PATTERNS).numpy()))) == [0, 1, 2]
    image, hole = to_bytes(PATTERNS[2:]).numpy(), (PIXELS[0] >= 48).numpy()
    filled = model.inpaint(image, hole, 8)
    np.testing.assert_array_equal(filled, model.inpaint(image, hole, 8, label="stripes"))
    assert (filled != model.inpaint(image, hole, 8, label="bars")).any()

    for words, message in (
        ("--label 7", "no class '7'. Its classes are: bars"),
        ("--label bars --denoise shapes", "no effect on --denoise"),
        ("evaluation.guidance=-1", "guidance must"),
    ):
        result = command(f"sample {path} {words}")
        assert result.code == 2
        assert message in result.err

    Path("shapes/bars").rename("shapes/columns")
    with pytest.raises(InputError, match="trained on other classes"):
        plan(*TINY, "energy.width=4", f"init_from={path}", base=FOLDERS)


def test_an_unconditional_run_refuses_a_label(plan, command):
    run = plan(*TINY[1:], "recipe=stable")
    execute(run)
    assert "trained without labels" in command(f"sample {run.folder.path} --label 7").err
    assert "no effect on samples" in command(f"sample {run.folder.path} evaluation.guidance=1").err
    with pytest.raises(InputError, match="trained without labels"):
        ebmlab.load(run.folder.path).sample(2, label=7)
    with pytest.raises(InputError, match="trained without classes"):
        plan(*TINY, f"init_from={run.folder.path}")


def test_the_digit_scores_are_those_of_the_loaded_model(plan):
    run = plan(*TINY, "evaluation.split=test")
    metrics = execute(run).metrics
    model, data = ebmlab.load(run.folder.path), BundledDigits(labels=True).load(".")
    correct = model.predict(data.test.numpy()).astype(int) == load_digits().target[-400:]
    assert metrics["accuracy"] == pytest.approx(100 * correct.mean())
    np.testing.assert_array_equal(model.sample(2, 7), model.sample(2, "7"))
    asked = model._chains({}).labels_of(range(80))
    shown = read_digits(torch.from_numpy(model.sample(80)).permute(0, 3, 1, 2))
    assert metrics["digit_agreement"] == pytest.approx(100 * float((shown == asked).double().mean()))


@pytest.mark.parametrize(
    "settings",
    [
        "regulariser=scale_free recipe=stable",
        "regulariser=repelling recipe=stable_colour",
        "regulariser=decorrelation loss=contrastive_divergence sampler=mala experiment.chains_from=0 "
        "evaluation.blur=1",
        "regulariser=variance_covariance loss=denoising_score_matching experiment.chains_from=0",
    ],
)
def test_other_regularisers_recipes_and_losses_train_with_labels(plan, small_files, settings):
    run = plan(*TINY, *settings.split(), "beta=1e-6", base=("data=file", "data.path=tints.npz"))
    assert execute(run).metrics["gradient_ratio"] > 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("data=digits data.labels=false", "loaded without labels"),
        ("data=file data.path=shapes/bars", "has no class folders"),
        ("data=file data.path=plain.npz", "lacks y_train"),
        ("data=file data.path=one", "has only 1 class"),
        ("data=digits energy=resnet", "takes no labels"),
        ("data=digits experiment.classifier_weight=0", "classifier_weight must"),
        ("data=digits experiment.classifier_shift=29", "28 pixels a side"),
    ],
)
def test_what_cannot_work_is_refused(plan, shapes, words, message):
    np.savez("plain.npz", images=np.random.default_rng(0).random((50, 8, 8)))
    shutil.copytree("shapes/bars", "one/bars")
    with pytest.raises(InputError, match=message):
        plan("experiment=classes", *words.split(), base=())


def test_every_split_keeps_each_image_with_its_label_and_hash(shapes):
    data = LabelledImageSet.of(LabelledImageFile("shapes", size=8).load("."))
    for split in ("train", "validation", "test"):
        images, labels = getattr(data, split), getattr(data, f"y_{split}")
        assert torch.equal(nearest_pattern(images), labels)
        assert set(labels.tolist()) == {0, 1, 2}
        assert list(data.row_hashes[split]) == [hash_image(x.permute(1, 2, 0).numpy()) for x in images]
    assert len(set(np.concatenate(list(data.row_hashes.values())))) == 120
    assert data.y_train[:15].unique().numel() == 3
    assert replace(data, y_train=data.y_train.flip(0)).digest != data.digest


def test_an_array_that_is_sorted_by_class_validates_on_every_class():
    x, y = np.random.default_rng(0).integers(256, size=(100, 4, 4, 3), dtype=np.uint8), np.arange(100) // 10
    data = LabelledImageSet.of(LabelledImages.from_arrays("sorted", x, y, x, y))
    assert data.y_validation.tolist() == list(range(10))
    assert data.train.shape == (90, 3, 4, 4)


def test_labelled_mnist_has_the_splits_of_unlabelled_mnist(real_data):
    folder = real_data("MNIST")
    plain, labelled = Mnist().load(folder), Mnist(labels=True).load(folder)
    for split in ("train", "validation", "test"):
        assert torch.equal(getattr(plain, split), getattr(labelled, split))
        labels = getattr(labelled, f"y_{split}")[-200:]
        assert (read_digits(getattr(labelled, split)[-200:]) == labels).sum() >= 194


def test_guidance_adds_the_classifiers_log_loss_and_no_label_means_the_predicted_one():
    with seeded(0, "energy"):
        energy, x = UNetEnergy((1, 8, 8), width=2, classes=3), torch.randn(6, 1, 8, 8)
        for weights in energy.parameters():
            torch.nn.init.normal_(weights, std=0.3)
    labels, logits = torch.arange(6) % 3, energy.logits(x)
    log_probabilities = logits.log_softmax(1)[torch.arange(6), labels]
    torch.testing.assert_close(energy(x, labels, guidance=2.0), energy(x, labels) - 2 * log_probabilities)
    assert torch.equal(energy(x), energy(x, logits.argmax(1)))
    assert (energy(x, labels) != energy(x, labels.roll(1))).all()
    with pytest.raises(InputError, match="takes no labels"):
        UNetEnergy((1, 8, 8), width=2)(x, labels)


@pytest.mark.parametrize("sampler", [AnnealedLangevin(8, 1, 1, annealing=8), Langevin(8, 1.0, 0.001, None)])
def test_chains_keep_their_labels_across_batches(sampler):
    def energy(x, labels):
        return (x - PATTERNS[labels]).square().sum((1, 2, 3)) / 2

    chains = Chains(sampler, PATTERNS.mean(0), 0, torch.device("cpu"), labels=torch.tensor([2, 0, 1]))
    assert nearest_pattern(chains.draw(energy, 600)).tolist() == [2, 0, 1] * 200


def test_a_shift_moves_each_image_by_at_most_its_limit():
    images = torch.zeros(200, 2, 5, 7)
    images[:, :, 2, 3] = 1
    moved = shifted(images, 1, stream(0, "shifts"))
    assert {tuple(place) for place in moved.nonzero()[:, 2:].tolist()} == {
        (row, column) for row in (1, 2, 3) for column in (2, 3, 4)
    }
    assert torch.equal(moved[:, 0], moved[:, 1])
    assert torch.equal(shifted(images, 0, stream(0, "shifts")), images)
