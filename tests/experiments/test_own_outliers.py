"""evaluation.ood"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from sklearn.metrics import roc_auc_score

from ebmlab.data import BundledDigits
from ebmlab.energies import MnistEnergy
from ebmlab.errors import InputError
from ebmlab.experiments import Generation
from ebmlab.runs.execute import execute
from ebmlab.store.records import RunFolder

SHORT = ("experiment.steps=2", "energy.width=4", "evaluation.steps=1")
OURS = ["auroc_noise", "auroc_scrambled", "auroc_inverted", "auroc_upside_down", "auroc_mirrored"]
pytestmark = pytest.mark.filterwarnings("ignore:.*cannot fill", "ignore:ebmlab has changed")


@pytest.fixture
def near(workspace):
    """Digits on their side, so that the answer is neither 0 nor 1: in near.npy, and in colour in photos/."""
    images = BundledDigits().load(None).test[:30, 0].mT.numpy()
    np.save("near.npy", images)
    Path("photos/inner").mkdir(parents=True)
    for i, image in enumerate(images):
        tinted = (image[..., None] * [1, 0.9, 0.7]).astype("u1")
        Image.fromarray(tinted).resize((45, 40)).save(f"photos/{'inner/' * (i % 2)}{i}.png")
    return images


def by_hand(folder, inliers, outliers):
    energy = Generation.load_from_checkpoint(folder.model).energy
    x = torch.tensor(np.concatenate([inliers, outliers]) / 127.5 - 1, dtype=torch.float32)
    return roc_auc_score([0] * len(inliers) + [1] * len(outliers), energy(x).detach())


def aurocs(metrics):
    return [name for name in metrics if name.startswith("auroc")]


def test_own_images_get_scikit_learns_auroc_and_an_edit_only_scores_again(plan, near, monkeypatch):
    np.savez("floats.npz", x=near / 255, y=np.arange(30))
    option = "evaluation.ood=[photos,near.npy,{path:floats.npz,name:unit,pixel_range:[0,1]}]"
    metrics = execute(run := plan(*SHORT, option)).metrics
    assert aurocs(metrics) == aurocs(run.metrics) == [*OURS, "auroc_photos", "auroc_near", "auroc_unit"]
    held_out = BundledDigits().load(None).validation
    photos = [[ImageOps.fit(Image.open(f), (28, 28)).convert("L")] for f in Path("photos").rglob("*.png")]
    expected = [by_hand(run.folder, held_out, x) for x in (photos, near[:, None], near[:, None])]
    assert [metrics[name] for name in aurocs(metrics)[5:]] == pytest.approx(expected, abs=1e-3)
    assert 0.02 < expected[1] != expected[0] < 0.98
    assert run.folder.image(run.evaluation, "ood_photos").exists()

    assert plan(*SHORT, option).is_done()
    np.save("near.npy", near[:9])
    monkeypatch.setattr(Generation, "training_step", None)
    again = plan(*SHORT, option)
    assert (again.id, plan(*SHORT).id, again.is_done()) == (run.id, run.id, False)
    expected = by_hand(run.folder, held_out, near[:9, None])
    assert execute(again).metrics["auroc_near"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_outliers_take_the_size_channels_and_scale_of_the_users_own_data(plan):
    deep = np.random.default_rng(0).integers(4096, size=(70, 6, 9, 3), dtype=np.uint16)
    np.savez("scans.npz", x_train=deep[:30], x_val=deep[30:45], x_test=deep[45:60])
    np.save("dim.npy", dim := deep[60:, ..., 0] // 20)  # on their own, they would pass for 8 bits
    base = ("data=file", "data.path=scans.npz", "data.pixel_range=[0,4095]")
    record = execute(run := plan(*SHORT, "evaluation.ood=dim.npy", base=base))
    inliers, outliers = deep[30:45].transpose(0, 3, 1, 2), dim[:, None].repeat(3, 1)
    expected = by_hand(run.folder, *((x * (255 / 4095)).round() for x in (inliers, outliers)))
    assert record.metrics["auroc_dim"] == pytest.approx(expected)
    shown = np.asarray(Image.open(run.folder.image(run.evaluation, "ood_dim")))[1:7, 1:10]
    assert any((shown == (image * (255 / 4095)).round()[..., None]).all() for image in dim)


@pytest.mark.slow
def test_a_run_of_the_release_is_scored_on_them(command, near):
    stored = next((Path(__file__).parents[1] / "runs/stored").glob("mnist_smoke_beta0_*"))
    folder = RunFolder(shutil.copytree(stored, Path("old")))
    before = folder.read()
    result = command("evaluate old evaluation.ood=[mirrored,near.npy] evaluation.likelihood=false")
    assert (result.code, "auroc_near" in result.out) == (0, True)
    energy = MnistEnergy(before.config["energy"]["width"])
    energy.load_state_dict(torch.load(folder.model)["energy"])
    x = torch.cat([BundledDigits().load(None).validation, torch.tensor(near)[:, None]]) / 127.5 - 1
    expected = roc_auc_score(np.arange(len(x)) >= len(x) - 30, energy(x).detach())
    after = folder.read()
    assert aurocs(after.metrics) == ["auroc_mirrored", "auroc_near"]
    assert after.metrics["auroc_near"] == pytest.approx(expected, abs=1e-3)
    assert before.evaluations.items() <= after.evaluations.items()


def test_what_shows_through_is_what_did_in_training(plan):
    Path("drawn").mkdir()
    for i, pixels in enumerate(np.random.default_rng(0).integers(256, size=(20, 6, 6, 4), dtype=np.uint8)):
        Image.fromarray(pixels).save(f"drawn/{i}.png")
    base = ("data=file", "data.path=drawn", "data.background=grey", "data.split_by=position")
    choices = ("drawn", "{path:drawn,background:grey}", "{path:drawn,background:white}")
    left, grey, white = (plan(f"evaluation.ood={choice}", base=base).extractor_digest for choice in choices)
    assert left == grey != white


def test_a_name_is_safe_in_a_path_or_a_table(plan, near):
    shutil.copy("near.npy", "=b&w $1.npy")
    run = plan("evaluation.ood=[noise,'=b&w $1.npy',{path:photos,name:'../up'}]")
    assert aurocs(run.metrics) == ["auroc_noise", "auroc_b_w_1", "auroc_up"]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("nois", "nois does not exist, and is none of noise, "),
        ("''", "empty path"),
        ("empty", "holds no images"),
        ("floats.npy", "run from 0 to 1.*beside the path"),
        ("./noise", "auroc_noise is taken"),
        ("[near.npy,other/near]", "auroc_near is taken"),
        ("{path:photos,size:3}", "evaluation.ood must be"),
    ],
)
def test_what_cannot_be_read_is_refused_before_training(plan, near, value, cause):
    np.save("floats.npy", near / near.max())
    Path("empty").mkdir()
    with pytest.raises(InputError, match=cause):
        plan(f"evaluation.ood={value}")
    assert not Path("runs").exists()
