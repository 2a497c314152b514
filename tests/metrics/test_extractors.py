"""The built-in extractors give their reference features, and their weights and caches are checked."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from pytorch_fid import fid_score, inception
from torchvision.models import inception_v3

from ebmlab.data.images import to_bytes, to_pixels
from ebmlab.data.mnist import BundledDigits, Mnist, read_mnist
from ebmlab.errors import InputError
from ebmlab.metrics import frechet_distance, load_extractor
from ebmlab.metrics.extractors import DigitClassifier
from ebmlab.metrics.images import cached_moments


@pytest.fixture(scope="module")
def digits():
    return BundledDigits().load(None).train


def random_weights(network):
    """Return random weights that are scaled so that the signal does not vanish in a deep network."""
    torch.manual_seed(0)
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight)
    return network.state_dict()


@pytest.mark.slow
def test_our_inception_pipeline_equals_pytorch_fids_on_the_same_weights(digits, tmp_path):
    weights = random_weights(inception_v3(num_classes=1008, aux_logits=False, init_weights=False))
    torch.save(weights, tmp_path / "weights.pth")
    files = [tmp_path / f"{i}.png" for i in range(8)]
    for image, file in zip(digits, files, strict=False):
        Image.fromarray(image[0].numpy()).save(file)
    with mock.patch.object(inception, "load_state_dict_from_url", return_value=weights):
        theirs = fid_score.get_activations(files, inception.InceptionV3(), batch_size=8, num_workers=0)

    extractor = load_extractor("inception", tmp_path / "weights.pth")
    ours = extractor(digits[:8]).numpy()
    assert not extractor.published_weights
    assert theirs.std(0).mean() > 1e-3 * np.abs(theirs).mean()
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5 * np.abs(theirs).max())

    # Their formula needs a full-rank covariance, and a `disp` argument that newer SciPy has dropped.
    varied = np.argsort(theirs.std(0))[-2:]
    moments = [m for half in np.split(theirs[:, varied], 2) for m in (half.mean(0), np.cov(half.T))]
    sqrtm = fid_score.linalg.sqrtm
    with mock.patch.object(fid_score.linalg, "sqrtm", lambda matrix, disp: (sqrtm(matrix), 0)):
        expected = fid_score.calculate_frechet_distance(*moments)
    assert frechet_distance(*np.split(ours[:, varied], 2)) == pytest.approx(expected, rel=1e-3)


def test_the_softmax_variant_gives_a_thousand_probabilities(digits, tmp_path):
    torch.save(random_weights(inception_v3(init_weights=False)), tmp_path / "weights.pth")
    features = load_extractor("inception_softmax", tmp_path / "weights.pth")(digits[:2])
    assert features.shape == (2, 1000)
    torch.testing.assert_close(features.sum(1), torch.ones(2))
    with pytest.raises(InputError, match="does not hold weights for the inception extractor"):
        load_extractor("inception", tmp_path / "weights.pth")


@pytest.mark.slow
def test_bfloat16_gives_nearly_the_same_features_under_another_digest(digits, tmp_path):
    weights = random_weights(inception_v3(num_classes=1008, aux_logits=False, init_weights=False))
    torch.save(weights, path := tmp_path / "weights.pth")
    exact, rounded = (load_extractor("inception", path, precision=name) for name in ("float32", "bfloat16"))
    expected, found = exact(digits[:1]), rounded(digits[:1])
    assert found.dtype == torch.float32
    assert 1e-4 < (found - expected).norm() / expected.norm() < 0.03
    assert rounded.weights_digest[:16] != exact.weights_digest[:16]  # These characters name the cache's file.
    assert "bfloat16" in rounded.note
    with pytest.raises(InputError, match="only in float32"):
        load_extractor("digits", precision="bfloat16")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*cannot fill")
def test_another_precision_scores_a_run_again_without_training_it(plan, tmp_path, monkeypatch):
    torch.save(random_weights(inception_v3(init_weights=False)), path := tmp_path / "weights.pth")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    inception = ("evaluation.extractor=inception_softmax", f"evaluation.weights={path}")
    exact, auto = (plan(*inception, f"evaluation.extractor_precision={name}") for name in ("float32", "auto"))
    assert exact.config["evaluation"]["extractor_precision"] is None
    assert auto.config["evaluation"]["extractor_precision"] == "bfloat16"
    assert auto.id == exact.id
    assert auto.evaluation != exact.evaluation
    assert auto.extractor_digest != exact.extractor_digest


def test_a_wrong_download_of_weights_is_not_kept(workspace, server):
    server.pages["/weights"] = b"<html>Sign in</html>"
    with pytest.raises(InputError, match=r"wrong checksum.*evaluation\.weights"):
        load_extractor("inception", url=f"{server.url}/weights")
    assert not [path for path in workspace.rglob("*") if path.is_file()]


def test_the_shipped_weights_are_the_ones_that_define_the_metric():
    assert load_extractor("digits").weights_digest.startswith("ae5fb21de3840e16")


def test_the_shipped_classifier_knows_mnist_and_ranks_real_above_noise(real_data):
    folder, extractor = real_data("MNIST"), load_extractor("digits")
    data, labels = Mnist().load(folder), read_mnist(folder)[3]
    predictions = DigitClassifier.trained()(to_pixels(data.test[:2000])).argmax(1).numpy()
    assert (predictions == labels[:2000]).mean() > 0.98
    reference, noise = extractor(data.validation[:1000]), to_bytes(torch.rand(500, 1, 28, 28) * 2 - 1)
    real_distance = frechet_distance(extractor(data.train[:500]), reference)
    assert 20 * real_distance < frechet_distance(extractor(noise), reference)


def test_pixels_have_one_declared_range():
    every_byte = torch.arange(256, dtype=torch.uint8)
    assert torch.equal(to_bytes(to_pixels(every_byte)), every_byte)
    with pytest.raises(InputError, match="255"):
        to_bytes(every_byte.float())
    with pytest.raises(InputError, match="uint8"):
        load_extractor("digits")(torch.zeros(2, 1, 28, 28))


def test_reference_statistics_are_cached_by_images_and_survive_damage(digits, tmp_path):
    real = load_extractor("digits")
    extractor = dataclasses.replace(real, features=mock.Mock(wraps=real.features))
    first, again = (cached_moments(digits[:9], extractor, tmp_path, "cpu") for _ in range(2))
    assert extractor.features.call_count == 1
    np.testing.assert_array_equal(first.covariance, again.covariance)
    next(tmp_path.iterdir()).write_bytes(b"PK torn")
    np.testing.assert_array_equal(cached_moments(digits[:9], extractor, tmp_path, "cpu").mean, first.mean)
    assert cached_moments(digits[9:18], extractor, tmp_path, "cpu").distance(first) > 1


def test_the_random_network_is_the_same_everywhere_and_takes_any_images(digits):
    extractor = load_extractor("random_conv")
    assert extractor.weights_digest.startswith("442cc1e2b02fcc15")
    assert extractor(torch.zeros(2, 3, 5, 9, dtype=torch.uint8)).shape == (2, 64)
    torch.testing.assert_close(extractor(digits[:4]), extractor(digits[:4].repeat(1, 3, 1, 1)))
    reference, other = digits[::2], digits[1::2]
    noise = torch.randn(other.shape, generator=torch.Generator().manual_seed(0))
    noisy = (to_bytes((to_pixels(other) + scale * noise).clamp(-1, 1)) for scale in (0, 0.2, 0.6))
    same, near, far = (frechet_distance(extractor(images), extractor(reference)) for images in noisy)
    assert 3 * same < near < far / 3
