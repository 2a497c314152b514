"""The networks in whose features images are compared. Each gives its scores a name of their own."""

import hashlib
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from ebmlab.data.images import to_pixels
from ebmlab.errors import InputError, MissingDataError
from ebmlab.files.arrays import digest
from ebmlab.files.download import download
from ebmlab.files.hub import cause, extra, model_folder, quiet

WEIGHTS = files("ebmlab.metrics") / "digit_classifier.pt"
CHOICES = (
    "random_conv, inception, inception_softmax, inception_timm, inception_timm_softmax, "
    "inception_timm_ignite, a hub model such as facebook/dinov2-small, or its folder"
)
TIMM_INCEPTION = "timm/inception_v3.tv_in1k"
TIMM_FEATURES = {
    **dict.fromkeys(("inception_timm", TIMM_INCEPTION), "pooled features"),
    "inception_timm_softmax": "class probabilities",
    "inception_timm_ignite": "class probabilities, for pixels in [0, 1] as pytorch-ignite passes them on,",
}
TIMM_SHA256 = "9c452c63a67fd03a38a78c401ba12d4be0e926df63c93403de3a29f6df20fefb"
# Each file's name ends in the start of its SHA-256.
WEIGHT_URLS = {
    "inception": (
        "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/"
        "pt_inception-2015-12-05-6726825d.pth"
    ),
    "inception_softmax": "https://download.pytorch.org/models/inception_v3_google-0cc3c7bd.pth",
}


class DigitClassifier(nn.Module):
    """`(B, 1, 28, 28)` in [-1, 1] to ten logits. scripts/train_digit_classifier.py made its weights."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 16, 5),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Conv2d(16, 32, 5),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(512, 64),
            nn.ReLU(),
        )
        self.head = nn.Linear(64, 10)

    @classmethod
    def trained(cls) -> "DigitClassifier":
        classifier = cls()
        with WEIGHTS.open("rb") as file:
            classifier.load_state_dict(torch.load(file, weights_only=True))
        return classifier.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))


class RandomConvolutions(nn.Sequential):
    """`(B, 3, height, width)` in [-1, 1] to 64 features: three strided convolutions, averaged over space."""

    def __init__(self) -> None:
        super().__init__()
        for inputs, outputs in ((3, 32), (32, 64), (64, 64)):
            layer = nn.utils.skip_init(nn.Conv2d, inputs, outputs, 3, stride=2, padding=1, bias=False)
            layer.weight = nn.Parameter(_signs(layer.weight.shape) * math.sqrt(2 / (9 * inputs)))
            self.extend([layer, nn.ReLU()])

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images).mean((2, 3))


def _signs(shape: torch.Size) -> Tensor:
    """From a hash, since a random generator's stream may change with the machine or the release."""
    noise = hashlib.shake_256(str(tuple(shape)).encode()).digest(shape.numel())
    return (torch.tensor(list(noise)) % 2 * 2.0 - 1).view(shape)


class HubModel(nn.Module):
    """Maps `(B, 1 or 3, height, width)` uint8 images, prepared by the model's own processor, to features.

    They are its pooled output; or, if it has no trained pooler, the mean of its last hidden state.
    """

    def __init__(self, source: str) -> None:
        super().__init__()
        transformers = extra("transformers", f"the extractor {source}")
        folder = model_folder(source, "extractor")
        options: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
        try:
            self.processor = transformers.AutoImageProcessor.from_pretrained(folder, **options)
            with quiet(transformers.logging):
                whole, loading = transformers.AutoModel.from_pretrained(
                    folder, dtype=torch.float32, output_loading_info=True, **options
                )
            self.model = getattr(whole, "vision_model", whole).eval()  # of a model of images and text
            # transformers fills in missing weights at random, and only warns.
            missing = set(loading["missing_keys"])
            self.pooled = not missing
            if untrained := sorted(name for name in missing if "pooler" not in name):
                raise ValueError(f"it has no weights for {untrained[0]}")
            self._require_repeatable()
        except Exception as error:  # transformers reports a model that does not fit in many types
            raise InputError(f"{source} cannot serve as an image extractor: {cause(error)}") from None
        weights = (value.numpy() for name, value in whole.state_dict().items() if name not in missing)
        facts = digest(*weights) + whole.config.to_json_string() + self.processor.to_json_string()
        self.digest = hashlib.sha256(facts.encode()).hexdigest()

    def forward(self, images: Tensor) -> Tensor:
        rgb = images.cpu().expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy()
        prepared = self.processor([Image.fromarray(image) for image in rgb], return_tensors="pt")
        output = self.model(pixel_values=prepared["pixel_values"].to(images.device))
        if self.pooled and output.get("pooler_output") is not None:
            return output["pooler_output"].flatten(1)
        hidden = output["last_hidden_state"]
        return hidden.mean(1) if hidden.ndim == 3 else hidden.mean((2, 3))  # tokens, or a feature map

    @torch.no_grad()
    def _require_repeatable(self) -> None:
        ramp = torch.arange(256, dtype=torch.uint8).view(1, 1, 16, 16)
        first, second = self(ramp.expand(2, -1, -1, -1))
        if (first - second).norm() > 1e-3 * first.norm():
            raise ValueError("its features are random, as a masked autoencoder's are")


@dataclass(frozen=True)
class Extractor:
    """Maps `(n, channels, height, width)` uint8 images to `(n, d)` features."""

    name: str
    network: nn.Module
    features: Callable[[nn.Module, Tensor], Tensor]
    batch_size: int
    weights_digest: str
    published_weights: bool = True
    note: str = ""  # what a reader of its scores must know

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
    `url` or from the publisher; timm's from that file or the Hugging Face hub. For any other `name`, a
    folder as `weights` holds the model, and `name` only names the scores.
    """
    if name in WEIGHT_URLS:
        return _inception(name, weights, url)
    if name in TIMM_FEATURES:
        return _timm_inception(name, weights, url)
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
        ways = (
            "Or give its path as evaluation.weights, or use evaluation.extractor=inception_timm, "
            "digits or random_conv, whose scores differ."
        )
        raise InputError(f"The {name} extractor has no weights: {error} {ways}") from None
    build, features = (_fid_inception, _pooled) if name == "inception" else (_imagenet_inception, _softmax)
    with _weights_file(path, name) as digest:
        network = build(torch.load(path, map_location="cpu", weights_only=True))
    return Extractor(name, network, features, 16, digest, digest.startswith(published))


def _timm_inception(name: str, weights: Path | None, url: str | None) -> Extractor:
    from torchvision.models import inception_v3

    if url:
        raise InputError(f"the weights of the extractor {name} come from the hub, or from a file")
    load_file = extra("safetensors.torch", f"the extractor {name}").load_file
    path = weights or model_folder(TIMM_INCEPTION, "extractor")
    path = path / "model.safetensors" if path.is_dir() else path
    # These weights take pixels in [-1, 1]. torchvision's `transform_input` only gets there from
    # ImageNet's normalisation. ignite's FID has it on without that, which washes the image out.
    ignite = name.endswith("_ignite")
    network = inception_v3(aux_logits=False, init_weights=False, transform_input=ignite)
    with _weights_file(path, name) as digest:
        network.load_state_dict(load_file(path))
    network.to(memory_format=torch.channels_last)  # which saves a quarter of the time on a CPU
    if not ignite:
        network.fc = nn.Sequential(network.fc, nn.Softmax(1)) if name.endswith("_softmax") else nn.Identity()
    note = (
        f"{name} is the {TIMM_FEATURES[name]} of torchvision's ImageNet Inception-v3. "
        "Its scores do not compare with standard FID, which has pytorch-fid's weights."
    )
    return Extractor(name, network, _softmax if ignite else _pooled, 16, digest, digest == TIMM_SHA256, note)


@contextmanager
def _weights_file(path: Path, name: str) -> Iterator[str]:
    """Gives the file's digest, and explains a failure to load it."""
    try:
        with path.open("rb") as file:
            yield hashlib.file_digest(file, "sha256").hexdigest()
    except Exception as error:  # the loaders report a damaged file in many types
        raise InputError(f"{path} does not hold weights for the {name} extractor: {cause(error)}") from None


def _digit_features(classifier: nn.Module, images: Tensor) -> Tensor:
    if images.shape[1:] != (1, 28, 28):
        shape = "×".join(map(str, images.shape[1:]))
        raise InputError(f"the digits extractor needs 1×28×28 images, not {shape}. Choose one of: {CHOICES}")
    return classifier.get_submodule("features")(to_pixels(images))


def _random_features(network: nn.Module, images: Tensor) -> Tensor:
    return network(to_pixels(images).expand(-1, 3, -1, -1))


def _fid_inception(weights: dict[str, Tensor]) -> nn.Module:
    """pytorch-fid's network, from its blocks: its own constructor always downloads, unchecked."""
    from pytorch_fid import inception
    from torchvision.models import inception_v3

    network = inception_v3(num_classes=1008, aux_logits=False, init_weights=False)
    for name, inputs, pooled in (("5b", 192, 32), ("5c", 256, 64), ("5d", 288, 64)):
        network.add_module(f"Mixed_{name}", inception.FIDInceptionA(inputs, pooled))
    for name, width in (("6b", 128), ("6c", 160), ("6d", 160), ("6e", 192)):
        network.add_module(f"Mixed_{name}", inception.FIDInceptionC(768, width))
    network.Mixed_7b, network.Mixed_7c = inception.FIDInceptionE_1(1280), inception.FIDInceptionE_2(2048)
    network.load_state_dict(weights)
    network.fc = nn.Identity()
    return network


def _imagenet_inception(weights: dict[str, Tensor]) -> nn.Module:
    from torchvision.models import inception_v3

    network = inception_v3(weights=None, init_weights=False, transform_input=True)
    network.load_state_dict(weights)
    return network


def _resized(images: Tensor) -> Tensor:
    return nn.functional.interpolate(images.expand(-1, 3, -1, -1) / 255, 299, mode="bilinear")


def _pooled(network: nn.Module, images: Tensor) -> Tensor:
    return network(2 * _resized(images) - 1)


def _softmax(network: nn.Module, images: Tensor) -> Tensor:
    return network(_resized(images)).softmax(1)
