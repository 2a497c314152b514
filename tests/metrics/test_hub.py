"""Extractors from the Hugging Face hub give their libraries' features, and load without a connection."""

import json
import shutil
import socket
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from ebmlab.continual import Backbone
from ebmlab.errors import InputError, MissingDataError
from ebmlab.metrics import load_extractor
from ebmlab.metrics.images import cached_features

DINO, TIMM = "facebook/dinov2-small", "timm/inception_v3.tv_in1k"
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
TINY_VIT = TINY | {"image_size": 16, "patch_size": 4}
IMAGES = torch.randint(256, (3, 3, 32, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers", reason="needs the hub extra")


@pytest.fixture
def no_connections(monkeypatch):
    """Fail the test if it tries to open a connection."""
    attempts = []

    def refuse(*address, **_):
        attempts.append(address)
        raise OSError("no connections in this test")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not attempts


def downloaded(name):
    """Load an extractor with downloads allowed, and skip the test if the hub cannot be reached."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EBMLAB_OFFLINE", "0")
        try:
            return load_extractor(name)
        except MissingDataError as error:
            pytest.skip(str(error))


@pytest.fixture(scope="module")
def dino(transformers):
    return downloaded(DINO)


@pytest.fixture(scope="module")
def inception(transformers):
    """Return the path of timm's Inception weights in the hub's cache."""
    from huggingface_hub import try_to_load_from_cache

    downloaded("inception_timm")
    return Path(try_to_load_from_cache(TIMM, "model.safetensors"))


@pytest.fixture
def save(transformers, tmp_path, no_connections):
    def write(model, name="model"):
        model.save_pretrained(tmp_path / name)
        transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(tmp_path / name)
        return tmp_path / name

    return write


def directly(transformers, source, model, images):
    """Run a model on images as transformers documents it, without any of our code."""
    processor = transformers.AutoImageProcessor.from_pretrained(source)
    pictures = [Image.fromarray(x.permute(1, 2, 0).squeeze(2).numpy()).convert("RGB") for x in images]
    with torch.no_grad():
        return model.eval()(**processor(pictures, return_tensors="pt"))


def test_dinov2_gives_what_transformers_gives_and_loads_offline(transformers, dino, no_connections):
    from huggingface_hub import try_to_load_from_cache

    folder = Path(try_to_load_from_cache(DINO, "config.json")).parent
    model = transformers.AutoModel.from_pretrained(folder)
    for images in (IMAGES[:1], IMAGES[1:, :1, :28, :28]):
        expected = directly(transformers, folder, model, images).pooler_output
        torch.testing.assert_close(dino(images), expected, rtol=1e-4, atol=1e-4)
    assert (dino.name, expected.shape) == (DINO, (2, 384))
    assert load_extractor(DINO).weights_digest == dino.weights_digest


@pytest.mark.slow
def test_inception_gives_what_timm_gives_and_loads_offline(inception, no_connections, tmp_path):
    timm = pytest.importorskip("timm", reason="needs the hub extra")
    model = timm.create_model(TIMM.removeprefix("timm/"), checkpoint_path=str(inception)).eval()
    # A distance must see the whole image, which is scaled as for standard FID.
    whole = {"crop_pct": 1.0, "crop_mode": "squash", "interpolation": "bilinear"}
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model) | whole)
    pooled, softmax = load_extractor("inception_timm"), load_extractor("inception_timm_softmax")
    for images in (IMAGES[:1], IMAGES[1:2, :1, :20, :28]):
        x = prepare(images.expand(1, 3, -1, -1) / 255)
        with torch.no_grad():
            features = model.forward_head(model.forward_features(x), pre_logits=True)
            expected = {pooled: features, softmax: model.fc(features).softmax(1)}
        for extractor, theirs in expected.items():
            ours = cached_features(images, extractor, tmp_path, "cpu")  # Both have the same weights.
            torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4 * theirs.max().item())
    assert pooled.published_weights
    assert torch.equal(load_extractor(TIMM, inception.parent)(images), pooled(images))


@pytest.mark.slow
def test_the_ignite_variant_is_inception_softmax_with_the_hubs_weights(inception, no_connections, tmp_path):
    from safetensors.torch import load_file
    from torchvision.models import inception_v3

    torch.save(inception_v3(init_weights=False).state_dict() | load_file(inception), tmp_path / "tv.pth")
    expected = load_extractor("inception_softmax", tmp_path / "tv.pth")(IMAGES[:1])
    torch.testing.assert_close(load_extractor("inception_timm_ignite")(IMAGES[:1]), expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*cannot fill")
def test_inception_is_fetched_and_its_scores_carry_its_name(inception, no_connections, command, workspace):
    settings = "budget=smoke logger=csv data=digits evaluation.samples=2 evaluation.held_out=2"
    settings += " evaluation.extractor=inception_timm_softmax experiment.steps=1"
    fetched = command("fetch table1-pair", settings)
    listed = "".join(line for line in fetched.out.splitlines() if "HF_HOME" in line)
    assert (fetched.code, "model.safetensors" in listed) == (0, True)
    assert command("train", settings).code == 0
    (record,) = (json.loads(path.read_text()) for path in workspace.glob("runs/*/record.json"))
    (evaluation,) = record["evaluations"].values()
    assert 0 < evaluation["metrics"]["fid_inception_timm_softmax"] < 2
    assert ("do not compare with standard FID" in evaluation["notes"][1], evaluation["caveats"]) == (True, [])
    assert {path.name.partition("-")[0] for path in workspace.rglob("*.npy")} == {"inception_timm_softmax"}


def test_inception_is_refused_without_its_weights(transformers, no_connections, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(MissingDataError, match="not in the hub's cache, and EBMLAB_OFFLINE"):
        load_extractor("inception_timm")
    (tmp_path / "model.safetensors").write_text("<html>")
    with pytest.raises(InputError, match="does not hold weights for the inception_timm extractor"):
        load_extractor("inception_timm", tmp_path)


def test_offline_a_model_that_is_not_cached_is_refused(transformers, no_connections):
    with pytest.raises(InputError, match="not in the hub's cache, and EBMLAB_OFFLINE"):
        load_extractor("nobody/no-such-model")


def test_a_pooler_without_weights_is_not_used(transformers, save):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**TINY_VIT))
    first, second = (load_extractor(str(save(model))) for _ in range(2))
    expected = directly(transformers, save(model), model.vit, IMAGES).last_hidden_state.mean(1)
    torch.testing.assert_close(first(IMAGES), expected)
    assert first.weights_digest == second.weights_digest


def test_an_extractor_takes_the_mean_token_and_a_backbone_the_class_token(transformers, save):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**TINY_VIT))
    folder = save(model)
    images = IMAGES[:, :, :16, :16]  # At the model's own size, neither resizes them.
    tokens = directly(transformers, folder, model.vit, images).last_hidden_state
    assert not torch.allclose(tokens.mean(1), tokens[:, 0], atol=0.1)
    torch.testing.assert_close(load_extractor(str(folder))(images), tokens.mean(1))
    torch.testing.assert_close(Backbone(str(folder))(images / 255), tokens[:, 0])


@pytest.mark.parametrize("load", [load_extractor, Backbone])
def test_a_model_whose_features_are_not_finite_is_refused(transformers, save, load):
    model = transformers.ViTModel(transformers.ViTConfig(**TINY_VIT))
    model.layernorm.weight.data.fill_(torch.nan)
    with pytest.raises(InputError, match="features are not finite"):
        load(str(save(model)))


def test_a_damaged_config_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"architecture": ')
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(InputError, match=r"config\.json is not valid JSON"):
        Backbone(str(tmp_path))


def test_a_model_of_images_and_text_lends_its_image_half(transformers, save):
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=TINY, vision_config=TINY_VIT))
    expected = directly(transformers, save(model), model.vision_model, IMAGES).pooler_output
    torch.testing.assert_close(load_extractor("mine", save(model))(IMAGES), expected)


def test_models_that_cannot_serve_are_refused(transformers, save, tmp_path):
    with pytest.raises(InputError, match="features are random"):
        load_extractor(str(save(transformers.ViTMAEModel(transformers.ViTMAEConfig(**TINY_VIT)))))
    folder = save(transformers.ViTModel(transformers.ViTConfig(**TINY_VIT)))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    with pytest.raises(InputError, match="has no weights for"):
        load_extractor(str(folder))

    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(config | own))
    with pytest.raises(InputError, match="custom code"):
        load_extractor(str(folder))
    assert not (tmp_path / "ran").exists()


def test_the_weights_and_not_their_place_identify_an_evaluation(transformers, save, plan):
    first, other = (save(transformers.ViTModel(transformers.ViTConfig(**TINY_VIT)), name) for name in "ab")
    moved = shutil.copytree(first, first.with_name("moved"))
    plans = [plan("evaluation.extractor=vit", f"evaluation.weights={path}") for path in (first, moved, other)]
    assert plans[0].evaluation == plans[1].evaluation != plans[2].evaluation
    assert {run.id for run in plans} == {plan().id}
    assert next(iter(plans[0].metrics)) == "fid_vit"
    assert "digits_present" in plans[0].metrics


def test_a_typo_and_a_missing_extra_are_told_apart(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match="of the hub extra"):
        load_extractor(DINO)
    with pytest.raises(InputError, match=r"no extractor 'digts'\. Choose one of"):
        load_extractor("digts")
