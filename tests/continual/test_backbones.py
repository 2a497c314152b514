"""Backbones are checked against timm's and transformers' own results, on tiny models and two real ones."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import ebmlab
from ebmlab.continual import Backbone, QuadraticEnergy, TaskSplit
from ebmlab.data import LabelledImages
from ebmlab.errors import InputError, MissingDataError
from ebmlab.experiments import Continual
from ebmlab.runs.execute import execute
from ebmlab.training import checkpoints

pytestmark = pytest.mark.slow
IMAGES = torch.randint(256, (3, 16, 16, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
PICTURES = [Image.fromarray(image.numpy()) for image in IMAGES]
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
OWN = ("experiment=continual", "data=file", "data.path=tints.npz", "experiment.tasks=3", "backbone=trunk")


@pytest.fixture
def timm():
    return pytest.importorskip("timm", reason="needs the hub extra")


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers", reason="needs the hub extra")


@pytest.fixture
def save(timm, workspace):
    """Write a small timm model for 16-pixel images into trunk/, and return it."""

    def write(seed=0):
        torch.manual_seed(seed)
        sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 24, "depth": 1}
        model = timm.create_model("vit_tiny_patch16_224", **sizes).eval()
        model.pretrained_cfg |= {"input_size": (3, 16, 16), "mean": (0.1, 0.5, 0.7), "crop_pct": 1.0}
        timm.models._hub.save_for_hf(model, "trunk", model_args=sizes, safe_serialization=True)
        return model

    return write


def test_a_timm_model_gives_what_timm_gives(timm, save):
    model, backbone = save(), Backbone("trunk")
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    tokens = model.forward_features(torch.stack([prepare(picture) for picture in PICTURES]))
    torch.testing.assert_close(backbone.encode(IMAGES), model.forward_head(tokens, pre_logits=True))
    torch.testing.assert_close(pickle.loads(pickle.dumps(backbone)).encode(IMAGES), backbone.encode(IMAGES))
    assert not backbone.state_dict()
    with torch.autocast("cpu"):
        mixed = backbone.train().encode(IMAGES)
    assert torch.equal(mixed, backbone.encode(IMAGES))


def test_a_transformers_model_gives_what_its_own_processor_leads_to(transformers, workspace):
    config = transformers.ViTConfig(**TINY, image_size=16, patch_size=4)
    model = transformers.ViTForImageClassification(config).eval()
    model.save_pretrained("trunk")
    # This processor swaps the red and blue channels.
    processor = transformers.MobileViTImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    processor.save_pretrained("trunk")
    class_token = model.vit(**processor(PICTURES, return_tensors="pt")).last_hidden_state[:, 0]
    torch.testing.assert_close(Backbone("trunk").encode(IMAGES), class_token)
    assert Backbone("trunk", 24).encode(IMAGES[..., :1]).shape == (3, 8)


def test_the_key_follows_weights_preprocessing_and_size_but_not_the_folder(save):
    save()
    keys = [Backbone("trunk").key, Backbone("trunk", 8).key]
    shutil.copytree("trunk", "moved")
    Path("moved/README.md").write_text("A model card")
    assert Backbone("moved").key == keys[0]
    settings = json.loads(Path("moved/config.json").read_text())
    settings["pretrained_cfg"]["mean"] = [0, 0, 0]
    Path("moved/config.json").write_text(json.dumps(settings))
    save(seed=1)
    assert len({*keys, Backbone("moved").key, Backbone("trunk").key}) == 4


def test_bfloat16_gives_nearly_the_same_features_under_another_key(save):
    save()
    exact, rounded = Backbone("trunk"), Backbone("trunk", precision="bfloat16")
    expected, found = exact.encode(IMAGES), rounded.encode(IMAGES)
    assert found.dtype == torch.float32
    assert 1e-4 < (found - expected).norm() / expected.norm() < 0.05
    assert rounded.key != exact.key
    assert torch.equal(pickle.loads(pickle.dumps(rounded)).encode(IMAGES), found)
    with pytest.raises(InputError, match="auto, float32 or bfloat16"):
        Backbone("trunk", precision="float16")


@pytest.mark.usefixtures("small_files")
def test_a_run_records_its_precision_and_keeps_it_on_another_processor(plan, save, monkeypatch):
    save()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    runs = {}
    for precision in ("float32", "bfloat16"):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda p=precision: p == "bfloat16")
        run = runs[precision] = plan("energy=quadratic", base=OWN)
        record = execute(run)
        assert record.config["experiment"]["backbone_precision"] == precision
        assert any(f"in {precision}" in note for note in record.evaluations[run.evaluation].notes)
    assert len(list(Path("runs/cache/backbones").glob("*.sqlite"))) == 2

    # A run that was stored without the setting computed in float32.
    folder = runs["float32"].folder
    record, model = json.loads(folder.record.read_text()), checkpoints.load(folder.model)
    del record["config"]["experiment"]["backbone_precision"], model["backbone"]["precision"]
    folder.record.write_text(json.dumps(record))
    torch.save(model, folder.model)
    assert ebmlab.load(folder.path).module.energy.trunk.precision == "float32"
    with pytest.raises(InputError, match=r"Set experiment\.backbone_precision=float32"):
        plan("energy=quadratic", f"init_from={folder.path}", base=OWN)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert ebmlab.load(runs["bfloat16"].folder.path).module.energy.trunk.precision == "bfloat16"


def test_missing_weights_are_never_left_random(save):
    from safetensors.torch import save_file

    weights = save().state_dict()
    del weights["blocks.0.mlp.fc1.weight"]
    save_file(weights, "trunk/model.safetensors")
    with pytest.raises(InputError, match=r"cannot serve as a backbone.*fc1\.weight"):
        Backbone("trunk")


@pytest.mark.usefixtures("small_files")
@pytest.mark.parametrize(
    "energy", ["quadratic", "quadratic energy.random_features=64", "gated_mlp", "softmax_mlp loss=replay"]
)
def test_an_energy_learns_on_it_and_predicts_as_it_was_scored(plan, save, energy, monkeypatch):

    save()
    steps = ("experiment.aware_steps=40", "experiment.learning_rate=1e-3", "budget=standard")
    run = plan(*f"energy={energy}".split(), *steps, base=OWN)
    assert not run.runs_dir.exists()
    assert not run.config["experiment"]["augment"]
    accuracy, data = execute(run).metrics["accuracy"], np.load("tints.npz")
    assert accuracy > 40
    monkeypatch.chdir(run.runs_dir)
    energies = Continual.load_from_checkpoint(run.folder.model).label_energies(
        torch.tensor(data["x_test"]).permute(0, 3, 1, 2)
    )
    assert 100 * (energies.argmin(1).numpy() == data["y_test"]).mean() == pytest.approx(accuracy)


def test_random_features_give_scikit_learns_discriminant_on_the_same_layer(save):
    save()
    random = np.random.default_rng(0)
    x, y = random.integers(256, size=(500, 16, 16, 3), dtype=np.uint8), np.arange(500) % 4
    x[..., 0] //= 1 + y[:, None, None].astype(np.uint8)
    data = LabelledImages.from_arrays("tints", x[:400], y[:400], x[400:], y[400:])
    backbone = Backbone("trunk")
    energies = [
        QuadraticEnergy((3, 16, 16), 4, ridge=0.25, backbone=backbone, random_features=40) for _ in range(2)
    ]
    for seed, energy in enumerate(energies):
        energy.learn(TaskSplit(data, tasks=2), seed)
    weight = energies[0].widen.weight
    assert not torch.equal(weight, energies[1].widen.weight)

    features = np.maximum(backbone.encode(torch.tensor(x)).double().numpy() @ weight.double().numpy(), 0)
    # A shrinkage of s is a ridge of s / (1 - s), with the covariance multiplied by 1 - s.
    peer = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.2).fit(features[:400], y[:400])
    expected = -0.8 * peer.decision_function(features[400:])
    found = energies[0](
        torch.tensor(x[400:]).permute(0, 3, 1, 2) / 255, torch.arange(4).expand(100, -1)
    ).numpy()
    np.testing.assert_allclose(found - found[:, :1], expected - expected[:, :1], atol=0.01)


@pytest.mark.usefixtures("small_files")
def test_further_classes_keep_the_first_runs_random_features(plan, save):
    save()
    execute(first := plan("energy=quadratic", "energy.random_features=16", base=OWN))
    np.savez("more.npz", **{k: 255 - v if k[0] == "x" else v + 6 for k, v in np.load("tints.npz").items()})
    further = ("energy=quadratic", "data.path=more.npz", f"init_from={first.folder.path}", "seed=1")
    execute(second := plan(*further, "energy.random_features=16", base=OWN))
    before, after = (checkpoints.load(run.folder.model)["energy"] for run in (first, second))
    assert torch.equal(before["widen.weight"], after["widen.weight"])
    with pytest.raises(InputError, match="random_features=16, and this run has 0"):
        plan(*further, base=OWN)


@pytest.mark.usefixtures("small_files")
def test_runs_share_features_until_the_weights_change(plan, save, monkeypatch):

    save()
    execute(first := plan("energy=quadratic", base=OWN))
    second = plan("energy=gated_mlp", "experiment.class_order=shuffled", base=OWN)
    computed, encode = [], Backbone.encode
    monkeypatch.setattr(Backbone, "encode", lambda self, x: computed.append(len(x)) or encode(self, x))
    assert execute(second).status == "finished"
    assert not computed

    save(seed=1)
    again = plan("energy=quadratic", base=OWN)
    assert again.id != first.id
    assert "(experiment.backbone) changed" in again.reason
    execute(again)
    assert sum(computed) == 240
    means = [checkpoints.load(run.folder.model)["energy"]["discriminant.means"] for run in (first, again)]
    assert not torch.allclose(*means)
    with pytest.raises(InputError, match=r"it was trained on .*weights"):
        Continual.load_from_checkpoint(first.folder.model)


@pytest.mark.usefixtures("small_files")
def test_further_classes_keep_the_first_runs_scaling_and_need_its_backbone(plan, save):
    save()
    execute(first := plan("energy=gated_mlp", base=OWN))
    np.savez("more.npz", **{k: 255 - v if k[0] == "x" else v + 6 for k, v in np.load("tints.npz").items()})
    further = ("energy=gated_mlp", "data.path=more.npz", f"init_from={first.folder.path}")
    execute(second := plan(*further, base=OWN))
    before, after = (checkpoints.load(run.folder.model)["energy"] for run in (first, second))
    assert len(after["top.embedding.weight"]) == 12
    assert torch.equal(before["centre"], after["centre"])
    with pytest.raises(InputError, match=r"backbone_size=16, and here is .*backbone_size=8"):
        plan(*further, "experiment.backbone_size=8", base=OWN)


@pytest.mark.usefixtures("small_files")
def test_a_project_folder_can_be_renamed(save, command, workspace, monkeypatch):
    save()
    Path("before").mkdir()
    for name in ("trunk", "tints.npz"):
        shutil.move(name, "before")
    monkeypatch.chdir("before")
    train = ("train budget=smoke logger=csv energy=gated_mlp", *OWN)
    assert command(*train).code == 0
    (first,) = Path("runs").glob("continual*")
    assert command(*train, f"init_from={first} seed=1").code == 0
    (second,) = Path("runs").glob("continual*seed1*")
    images = np.load("tints.npz")["x_test"]
    expected = ebmlab.load(second).energy(images)

    monkeypatch.chdir(workspace)
    Path("before").rename("after")
    model = ebmlab.load("after" / second)
    np.testing.assert_array_equal(model.energy(images), expected)
    assert Path(model.config["init_from"]) == workspace / "after" / first
    monkeypatch.chdir("after")
    assert command(f"evaluate {second}").code == 0
    assert command(*train, f"init_from={second} seed=2").code == 0


@pytest.mark.usefixtures("small_files")
@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("energy=gated_conv", "has a trunk of its own"),
        ("energy=quadratic energy.filters=8", "would be ignored"),
        ("energy=quadratic experiment.backbone_size=18", "patches of 4 pixels"),
        ("energy=quadratic experiment.backbone_size=0", "from 1 to 1024"),
        ("energy=quadratic energy.random_features=12289", "from 0 to 12288"),
        ("energy=quadratic backbone=null energy.random_features=8", "would be ignored"),
        ("energy=quadratic backbone=resnet18", "no hub model's name"),
        ("energy=quadratic backbone=.", "needs config.json"),
        ("energy=quadratic backbone=timm/absent", "EBMLAB_OFFLINE"),
        ("energy=quadratic backbone=null experiment.backbone_size=16", "would be ignored"),
        ("energy=quadratic backbone=null experiment.backbone_precision=bfloat16", "would be ignored"),
        ("energy=quadratic experiment.backbone=null", "would be ignored"),
    ],
)
def test_what_does_not_fit_is_refused_before_any_folder(command, save, overrides, cause):
    save()
    result = command("train budget=smoke", *OWN, overrides)
    assert result.code == 2
    assert cause in result.err
    assert not Path("runs").exists()


@pytest.mark.parametrize(("name", "side"), [("timm/resnet18.a1_in1k", 96), ("facebook/dinov2-small", 98)])
def test_a_hub_model_knows_cifar_10_from_eight_images_a_class(timm, real_data, monkeypatch, name, side):
    from ebmlab.data import Cifar10, LabelledImages

    whole = Cifar10().load(real_data("cifar10.npz"))
    monkeypatch.setenv("EBMLAB_OFFLINE", "0")
    try:
        backbone = Backbone(name, side)
    except MissingDataError as error:
        pytest.skip(str(error))
    rows = torch.stack([(whole.y_train == label).nonzero()[:12, 0] for label in range(10)], 1).flatten()
    x, y = whole.x_train[rows].numpy(), whole.y_train[rows].numpy()
    data = LabelledImages.from_arrays("part", x[:80], y[:80], x[80:], y[80:])
    energy = QuadraticEnergy(data.image_shape, 10, ridge=1.0, backbone=backbone)
    assert energy.learn(TaskSplit(data, 5), seed=0).final >= 45
