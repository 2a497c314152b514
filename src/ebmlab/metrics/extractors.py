"""Load the feature extractors, which are the networks that compare generated images with real ones.

Scores from different extractors are not comparable, so each metric's name includes its extractor's.
"""

import hashlib
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

from ebmlab.accel.precision import Precision, computing_in, resolve_precision
from ebmlab.data.images import to_pixels
from ebmlab.errors import InputError, MissingDataError
from ebmlab.files import hub
from ebmlab.files.arrays import digest
from ebmlab.files.download import download
from ebmlab.files.pretrained import TransformersModel, require_repeatable

DIGIT_CLASSIFIER_WEIGHTS = files("ebmlab.metrics") / "digit_classifier.pt"
SMALL_NETWORK_BATCH = 256
LARGE_NETWORK_BATCH = 16
INCEPTION_SIDE = 299
# These layers of Inception stay in float32. Rounding in the first three would move its features by 9%.
INCEPTION_FLOAT32_LAYERS = ("Conv2d_1a_3x3", "Conv2d_2a_3x3", "Conv2d_2b_3x3", "fc")

# The extractors that accept images of any shape, as error messages list them.
GENERAL_EXTRACTORS = (
    "random_conv, inception, inception_softmax, inception_timm, inception_timm_softmax, "
    "inception_timm_ignite, a hub model such as facebook/dinov2-small, or its folder"
)
# The extractors whose weights are downloaded from a URL. Each file's name ends in the start of its SHA-256.
WEIGHT_URLS = {
    "inception": (
        "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/"
        "pt_inception-2015-12-05-6726825d.pth"
    ),
    "inception_softmax": "https://download.pytorch.org/models/inception_v3_google-0cc3c7bd.pth",
}
TIMM_INCEPTION = "timm/inception_v3.tv_in1k"
TIMM_INCEPTION_SHA256 = "9c452c63a67fd03a38a78c401ba12d4be0e926df63c93403de3a29f6df20fefb"
# The extractors that use timm's Inception weights, and what their notes call their features.
TIMM_FEATURES = {
    "inception_timm": "pooled features",
    TIMM_INCEPTION: "pooled features",
    "inception_timm_softmax": "class probabilities",
    "inception_timm_ignite": "class probabilities, for pixels in [0, 1] as pytorch-ignite passes them on,",
}


@dataclass(frozen=True)
class Extractor:
    """Maps images to the features on which a metric is computed. `load_extractor` builds one.

    Attributes:
        name: The name that appears in metric names, such as "digits" in `fid_digits`.
        network: The module that holds the weights.
        features: Takes `network` and a batch of uint8 images, and returns their features. It includes
            the preprocessing.
        batch_size: The number of images that go through the network at once.
        weights_digest: A hash of the weights, and of the precision unless it is float32. Scores are
            comparable only if this is the same.
        published_weights: False if an Inception extractor's weights are not the published file.
        note: What a reader of the scores needs to know about this extractor, if anything.
        precision: The precision in which the network computes, which is `float32` or `bfloat16`.
    """

    name: str
    network: nn.Module
    features: Callable[[nn.Module, Tensor], Tensor]
    batch_size: int
    weights_digest: str
    published_weights: bool = True
    note: str = ""
    precision: str = "float32"

    @torch.no_grad()
    def __call__(self, images: Tensor, device: torch.device | str = "cpu") -> Tensor:
        """Compute the features of a set of images.

        Args:
            images: A uint8 tensor of shape `(N, C, H, W)`, with one or three channels.
            device: Where the network runs.

        Returns:
            The features, of shape `(N, D)`, on the CPU.
        """
        if images.dtype != torch.uint8 or images.ndim != 4:
            raise InputError(
                "images must be a uint8 tensor of shape (n, channels, height, width), "
                f"not {images.dtype} of shape {tuple(images.shape)}"
            )
        network = self.network.to(device).eval()
        batches = images.split(self.batch_size)
        with computing_in(self.precision, torch.device(device)):
            return torch.cat([self.features(network, batch.to(device)).float().cpu() for batch in batches])


def load_extractor(
    name: str, weights: Path | None = None, url: str | None = None, precision: Precision = "float32"
) -> Extractor:
    """Load a network that turns images into features, for `frechet_distance` and similar metrics.

    These extractors have names of their own. Only `inception` gives the standard FID.

    - `digits`: 64 features from a small MNIST classifier that ships with ebmlab, for 1 × 28 × 28 images.
    - `random_conv`: 64 features from untrained convolutions, which respond to texture but not to content.
    - `inception`: the 2,048 pooled features of pytorch-fid's Inception-v3.
    - `inception_softmax`: the 1,000 class probabilities of torchvision's Inception-v3.
    - `inception_timm` and `inception_timm_softmax`: the pooled features or the class probabilities of
      torchvision's Inception-v3, for pixels in [-1, 1], with the weights that timm publishes on the hub.
    - `inception_timm_ignite`: the same as `inception_softmax`, with the weights from the hub.

    Any other name stands for a transformers image model. Its features are its pooled output or, if it
    has no trained pooler, the mean of its last hidden state. Models from the hub need the `hub` extra.

    Args:
        name: One of the names above, a hub model in the form `owner/name`, or a folder that transformers
            has saved.
        weights: For an Inception extractor, a file of weights to use instead of downloading them. For a
            transformers model, its folder, in which case `name` only labels the scores.
        url: For `inception` and `inception_softmax`, a mirror from which to download the weights into
            torch's hub cache. The download must match the published checksum.
        precision: `float32`, or `bfloat16` for an Inception extractor or a transformers model. `auto` takes
            bfloat16 on a machine without a CUDA card whose processor has instructions for it. bfloat16 lowers
            the Fréchet distances of `inception_timm` by about 0.4%.

    Returns:
        An `Extractor`. Calling it as `extractor(images, device="cpu")` maps uint8 `(N, C, H, W)` images to
        `(N, D)` features on the CPU.

    Example:
        >>> extractor = load_extractor("random_conv")
        >>> extractor(torch.zeros(5, 3, 32, 32, dtype=torch.uint8)).shape
        torch.Size([5, 64])
    """
    if resolve_precision(precision) == "float32":
        return _load_by_name(name, weights, url)
    if name in ("digits", "random_conv"):
        raise InputError(f"the {name} extractor computes only in float32, so set its precision to that")
    return _in_bfloat16(_load_by_name(name, weights, url))


def _load_by_name(name: str, weights: Path | None, url: str | None) -> Extractor:
    if name in ("digits", "random_conv"):
        return _load_shipped(name, weights, url)
    if name in WEIGHT_URLS:
        return _load_inception(name, weights, url)
    if name in TIMM_FEATURES:
        return _load_timm_inception(name, weights, url)
    if name and (weights or "/" in name or Path(name).is_dir()):
        return _load_hub_model(name, weights, url)
    raise InputError(f"there is no extractor {name!r}. Choose one of: digits, {GENERAL_EXTRACTORS}")


def _in_bfloat16(extractor: Extractor) -> Extractor:
    """Switch an extractor to bfloat16. Its new digest keeps its cached features and its scores apart."""
    network = extractor.network
    if not isinstance(network, HubModel):
        for name in INCEPTION_FLOAT32_LAYERS:
            setattr(network, name, _InFloat32(network.get_submodule(name)))
    return replace(
        extractor,
        precision="bfloat16",
        weights_digest=hashlib.sha256(f"{extractor.weights_digest} in bfloat16".encode()).hexdigest(),
        note=f"{extractor.note} The {extractor.name} extractor computed in bfloat16.".lstrip(),
    )


class _InFloat32(nn.Sequential):
    """Runs its layers in float32, inside a network that runs under autocast."""

    def forward(self, x: Tensor) -> Tensor:
        with computing_in("float32", x.device):
            return super().forward(x.float())


# The two extractors that ship with ebmlab.


class DigitClassifier(nn.Module):
    """Maps `(B, 1, 28, 28)` images in [-1, 1] to the logits of the ten digits.

    The `digits` extractor uses its last hidden layer. scripts/train_digit_classifier.py trained it.
    """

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
        """Return the classifier with the weights that ship with ebmlab, in evaluation mode."""
        classifier = cls()
        with DIGIT_CLASSIFIER_WEIGHTS.open("rb") as file:
            classifier.load_state_dict(torch.load(file, weights_only=True))
        return classifier.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))


class RandomConvolutions(nn.Sequential):
    """Maps `(B, 3, H, W)` images in [-1, 1] to 64 features, by three untrained, strided convolutions.

    The weights are fixed random signs at the scale of He initialisation. The last layer's activations are
    averaged over space.
    """

    def __init__(self) -> None:
        super().__init__()
        for inputs, outputs in ((3, 32), (32, 64), (64, 64)):
            layer = nn.utils.skip_init(nn.Conv2d, inputs, outputs, 3, stride=2, padding=1, bias=False)
            layer.weight = nn.Parameter(_fixed_signs(layer.weight.shape) * math.sqrt(2 / (9 * inputs)))
            self.extend([layer, nn.ReLU()])

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images).mean((2, 3))


def _fixed_signs(shape: torch.Size) -> Tensor:
    """Return pseudo-random values of ±1 that depend only on `shape`."""
    # They come from a hash, because a generator's numbers may differ between machines and torch versions.
    noise = hashlib.shake_256(str(tuple(shape)).encode()).digest(shape.numel())
    bits = torch.tensor(list(noise)) % 2
    return (2.0 * bits - 1).view(shape)


def _load_shipped(name: str, weights: Path | None, url: str | None) -> Extractor:
    if weights or url:
        raise InputError(f"the {name} extractor ships with its weights, and takes no others")
    network = DigitClassifier.trained() if name == "digits" else RandomConvolutions()
    features = _digit_features if name == "digits" else _random_conv_features
    weight_bytes = b"".join(tensor.numpy().tobytes() for tensor in network.state_dict().values())
    return Extractor(name, network, features, SMALL_NETWORK_BATCH, hashlib.sha256(weight_bytes).hexdigest())


def _digit_features(classifier: nn.Module, images: Tensor) -> Tensor:
    if images.shape[1:] != (1, 28, 28):
        shape = "×".join(map(str, images.shape[1:]))
        raise InputError(
            f"the digits extractor needs 1×28×28 images, not {shape}. Choose one of: {GENERAL_EXTRACTORS}"
        )
    return classifier.get_submodule("features")(to_pixels(images))


def _random_conv_features(network: nn.Module, images: Tensor) -> Tensor:
    return network(to_pixels(images).expand(-1, 3, -1, -1))


# The variants of Inception-v3. torchvision and pytorch-fid are slow to import, so that is done on demand.


def _load_inception(name: str, weights: Path | None, url: str | None) -> Extractor:
    """Load `inception` or `inception_softmax` from a file, from torch's hub cache or from a URL."""
    file_name = WEIGHT_URLS[name].rpartition("/")[2]
    cached = Path(torch.hub.get_dir(), "checkpoints", file_name)
    published_hash_prefix = cached.stem.rpartition("-")[2]
    try:
        path = weights or download(cached, [url or WEIGHT_URLS[name]], f"sha256:{published_hash_prefix}")
    except MissingDataError as error:
        raise InputError(
            f"The {name} extractor has no weights: {error} You can also give the file's path as "
            "evaluation.weights, or set evaluation.extractor to inception_timm, digits or random_conv, "
            "whose scores are not comparable with this extractor's."
        ) from None

    build = _fid_inception if name == "inception" else _imagenet_inception
    with _loading_weights(path, name) as file_hash:
        network = build(torch.load(path, map_location="cpu", weights_only=True))
    return Extractor(
        name,
        network,
        features=_run_on_centred_pixels if name == "inception" else _softmax_on_unit_pixels,
        batch_size=LARGE_NETWORK_BATCH,
        weights_digest=file_hash,
        published_weights=file_hash.startswith(published_hash_prefix),
    )


def _load_timm_inception(name: str, weights: Path | None, url: str | None) -> Extractor:
    """Load the weights that timm publishes into torchvision's Inception-v3, which has the same layers."""
    from torchvision.models import inception_v3

    if url:
        raise InputError(f"the {name} extractor loads its weights from the hub or a file, and takes no URL")
    safetensors = hub.import_extra("safetensors.torch", f"the extractor {name}")
    path = weights or hub.model_folder(TIMM_INCEPTION, "extractor")
    if path.is_dir():
        path = path / "model.safetensors"

    # These weights expect pixels in [-1, 1]. torchvision's `transform_input` converts to that range from
    # ImageNet's normalisation. pytorch-ignite's FID applies it to pixels in [0, 1], which washes out the
    # image. The ignite variant does the same, so that its scores match that library's.
    like_ignite = name == "inception_timm_ignite"
    network = inception_v3(aux_logits=False, init_weights=False, transform_input=like_ignite)
    with _loading_weights(path, name) as file_hash:
        network.load_state_dict(safetensors.load_file(path))
    network.to(memory_format=torch.channels_last)  # This saves a quarter of the time on a CPU.
    if name == "inception_timm_softmax":
        network.fc = nn.Sequential(network.fc, nn.Softmax(1))
    elif not like_ignite:
        network.fc = nn.Identity()
    return Extractor(
        name,
        network,
        features=_softmax_on_unit_pixels if like_ignite else _run_on_centred_pixels,
        batch_size=LARGE_NETWORK_BATCH,
        weights_digest=file_hash,
        published_weights=file_hash == TIMM_INCEPTION_SHA256,
        note=(
            f"{name} is the {TIMM_FEATURES[name]} of torchvision's ImageNet Inception-v3. "
            "Its scores do not compare with standard FID, which has pytorch-fid's weights."
        ),
    )


@contextmanager
def _loading_weights(path: Path, name: str) -> Iterator[str]:
    """Yield the file's SHA-256, and turn any failure to read or load the file into an `InputError`."""
    try:
        with path.open("rb") as file:
            yield hashlib.file_digest(file, "sha256").hexdigest()
    except Exception as error:  # The loaders raise many types of error for a damaged file.
        reason = hub.summarise_error(error)
        raise InputError(f"{path} does not hold weights for the {name} extractor: {reason}") from None


def _fid_inception(weights: dict[str, Tensor]) -> nn.Module:
    """Build pytorch-fid's Inception-v3, without its classifier.

    It is assembled from that library's blocks, because the library's own constructor takes no weights:
    it downloads them, and does not verify the download.
    """
    from pytorch_fid import inception
    from torchvision.models import inception_v3

    network = inception_v3(num_classes=1008, aux_logits=False, init_weights=False)
    network.Mixed_5b = inception.FIDInceptionA(192, pool_features=32)
    network.Mixed_5c = inception.FIDInceptionA(256, pool_features=64)
    network.Mixed_5d = inception.FIDInceptionA(288, pool_features=64)
    network.Mixed_6b = inception.FIDInceptionC(768, channels_7x7=128)
    network.Mixed_6c = inception.FIDInceptionC(768, channels_7x7=160)
    network.Mixed_6d = inception.FIDInceptionC(768, channels_7x7=160)
    network.Mixed_6e = inception.FIDInceptionC(768, channels_7x7=192)
    network.Mixed_7b = inception.FIDInceptionE_1(1280)
    network.Mixed_7c = inception.FIDInceptionE_2(2048)
    network.load_state_dict(weights)
    network.fc = nn.Identity()
    return network


def _imagenet_inception(weights: dict[str, Tensor]) -> nn.Module:
    """Build torchvision's Inception-v3, with its ImageNet classifier."""
    from torchvision.models import inception_v3

    network = inception_v3(weights=None, init_weights=False, transform_input=True)
    network.load_state_dict(weights)
    return network


def _resize_for_inception(images: Tensor) -> Tensor:
    """Convert uint8 images to RGB in [0, 1], and resize them to Inception's input size."""
    return nn.functional.interpolate(images.expand(-1, 3, -1, -1) / 255, INCEPTION_SIDE, mode="bilinear")


def _run_on_centred_pixels(network: nn.Module, images: Tensor) -> Tensor:
    """Return the network's output for pixels in [-1, 1]."""
    return network(2 * _resize_for_inception(images) - 1)


def _softmax_on_unit_pixels(network: nn.Module, images: Tensor) -> Tensor:
    """Return the softmax of the network's output for pixels in [0, 1]."""
    return network(_resize_for_inception(images)).softmax(1)


# Any image model of transformers.


class HubModel(nn.Module):
    """Maps uint8 `(B, 1 or 3, H, W)` images to features, with a transformers model and its own processor.

    Attributes:
        digest: A hash of the model's weights, its configuration and its processor's settings.
    """

    def __init__(self, source: str) -> None:
        super().__init__()
        transformers = hub.import_extra("transformers", f"the extractor {source}")
        folder = hub.model_folder(source, "extractor")
        try:
            self.model = TransformersModel(transformers, folder, token_pooling="mean")
            self.network = self.model.network  # As a submodule, it moves with this module's `to`.
            ramp = torch.arange(256, dtype=torch.uint8).view(1, 1, 16, 16)
            with torch.no_grad():
                first, second = self(ramp.expand(2, -1, -1, -1))
            require_repeatable(first, second)
        except Exception as error:  # transformers raises many types of error for an unsuitable model.
            reason = hub.summarise_error(error)
            raise InputError(f"{source} cannot serve as an image extractor: {reason}") from None
        self.digest = _hash_model(self.model)

    def forward(self, images: Tensor) -> Tensor:
        rgb = images.cpu().expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy()
        processed = self.model.processor([Image.fromarray(image) for image in rgb], return_tensors="pt")
        return self.model.features(processed["pixel_values"].to(images.device))


def _hash_model(model: TransformersModel) -> str:
    """Hash a model's stored weights and settings. Missing weights are random, so they are left out."""
    state = model.whole.state_dict()
    weights = [value.numpy() for name, value in state.items() if name not in model.missing_weights]
    identity = digest(*weights) + model.whole.config.to_json_string() + model.processor.to_json_string()
    return hashlib.sha256(identity.encode()).hexdigest()


def _load_hub_model(name: str, weights: Path | None, url: str | None) -> Extractor:
    if url or (weights and not weights.is_dir()):
        raise InputError(
            f"the extractor {name} is a transformers model, so its weights come from the hub or from a "
            "folder, not from a URL or a single file"
        )
    model = HubModel(str(weights or name))
    return Extractor(name, model, HubModel.__call__, LARGE_NETWORK_BATCH, model.digest)
