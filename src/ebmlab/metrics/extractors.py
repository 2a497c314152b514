"""The networks in whose features images are compared. Each gives its score its own name."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor, nn

from ebmlab.data.download import download
from ebmlab.data.images import to_pixels
from ebmlab.errors import InputError, MissingDataError
from ebmlab.metrics.digit_classifier import DigitClassifier
from ebmlab.metrics.hub import HubModel
from ebmlab.metrics.random_features import RandomConvolutions

CHOICES = (
    "random_conv, inception, inception_softmax, a hub model such as facebook/dinov2-small, or its folder"
)
# Each file's name ends in the start of its SHA-256.
WEIGHT_URLS = {
    "inception": (
        "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/"
        "pt_inception-2015-12-05-6726825d.pth"
    ),
    "inception_softmax": "https://download.pytorch.org/models/inception_v3_google-0cc3c7bd.pth",
}


@dataclass(frozen=True)
class Extractor:
    """Maps `(n, channels, height, width)` uint8 images to `(n, d)` features."""

    name: str
    network: nn.Module
    features: Callable[[nn.Module, Tensor], Tensor]
    batch_size: int
    weights_digest: str
    published_weights: bool = True

    @torch.no_grad()
    def __call__(self, images: Tensor, device: torch.device | str = "cpu") -> Tensor:
        if images.dtype != torch.uint8 or images.ndim != 4:
            raise InputError(f"images must be (n, c, h, w) uint8, not {tuple(images.shape)} {images.dtype}")
        network = self.network.to(device).eval()
        batches = images.split(self.batch_size)
        return torch.cat([self.features(network, batch.to(device)).cpu() for batch in batches])


def load_extractor(name: str, weights: Path | None = None, url: str | None = None) -> Extractor:
    """One of ours by name, a hub model as `owner/name`, or a folder that transformers has saved.

    Inception's weights come from the file `weights`, or from torch's hub cache, which is filled from
    `url` or from the publisher. With a folder as `weights`, `name` only names the scores.
    """
    if name in WEIGHT_URLS:
        return _inception(name, weights, url)
    if name in ("digits", "random_conv"):
        if weights or url:
            raise InputError(f"the {name} extractor ships with its weights, and takes no others")
        network = DigitClassifier.trained() if name == "digits" else RandomConvolutions()
        values = b"".join(tensor.numpy().tobytes() for tensor in network.state_dict().values())
        features = _digit_features if name == "digits" else _random_features
        return Extractor(name, network, features, 256, hashlib.sha256(values).hexdigest())
    if not (name and (weights or "/" in name or Path(name).is_dir())):
        raise InputError(f"there is no extractor {name!r}. Choose one of: digits, {CHOICES}")
    if url or (weights and not weights.is_dir()):
        raise InputError(f"the weights of the extractor {name} come from the hub, or from a folder")
    model = HubModel(str(weights or name))
    return Extractor(name, model, HubModel.__call__, 16, model.digest)


def _inception(name: str, weights: Path | None, url: str | None) -> Extractor:
    cached = Path(torch.hub.get_dir(), "checkpoints", WEIGHT_URLS[name].rpartition("/")[2])
    published = cached.stem.rpartition("-")[2]
    try:
        path = weights or download(cached, [url or WEIGHT_URLS[name]], f"sha256:{published}")
    except MissingDataError as error:
        ways = "Or give its path as evaluation.weights, or use evaluation.extractor=digits or random_conv."
        raise InputError(f"The {name} extractor has no weights: {error} {ways}") from None
    build, features = (_fid_inception, _pooled) if name == "inception" else (_imagenet_inception, _softmax)
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        network = build(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # torch.load reports a damaged file in many types
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path} does not hold weights for the {name} extractor: {cause}") from None
    return Extractor(name, network, features, 16, digest, digest.startswith(published))


def _digit_features(classifier: nn.Module, images: Tensor) -> Tensor:
    if images.shape[1:] != (1, 28, 28):
        shape = "×".join(map(str, images.shape[1:]))
        raise InputError(f"the digits extractor needs 1×28×28 images, not {shape}. Choose one of: {CHOICES}")
    return classifier.get_submodule("features")(to_pixels(images))


def _random_features(network: nn.Module, images: Tensor) -> Tensor:
    return network(to_pixels(images).expand(-1, 3, -1, -1))


def _fid_inception(weights: dict[str, Tensor]) -> nn.Module:
    from pytorch_fid import inception

    # Its constructor always downloads, unchecked, and takes no path.
    with mock.patch.object(inception, "load_state_dict_from_url", return_value=weights):
        return inception.InceptionV3()


def _imagenet_inception(weights: dict[str, Tensor]) -> nn.Module:
    from torchvision.models import inception_v3

    network = inception_v3(weights=None, init_weights=False, transform_input=True)
    network.load_state_dict(weights)
    return network


def _unit_rgb(images: Tensor) -> Tensor:
    return images.expand(-1, 3, -1, -1) / 255


def _pooled(network: nn.Module, images: Tensor) -> Tensor:
    return network(_unit_rgb(images))[0].flatten(1)


def _softmax(network: nn.Module, images: Tensor) -> Tensor:
    return network(nn.functional.interpolate(_unit_rgb(images), 299, mode="bilinear")).softmax(1)
