"""Use a pretrained timm or transformers model as a frozen feature extractor.

The key of the feature cache covers the code of this file and of files/pretrained.py. After an edit to
either, other than to comments or formatting, features are therefore computed again.
"""

import ast
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from ebmlab.accel.precision import Precision, computing_in, resolve_precision
from ebmlab.errors import InputError
from ebmlab.files import hub, pretrained

MAX_SIDE = 1024
# The network gets batches of at most this many pixels.
CPU_BATCH_PIXELS = 2**18
ACCELERATOR_BATCH_PIXELS = 2**22
# This is read at import, so that it is the code that runs even if the files are edited later.
SOURCE_CODE = [ast.unparse(ast.parse(Path(file).read_bytes())) for file in (__file__, pretrained.__file__)]


@dataclass(frozen=True)
class _LoadedModel:
    """Holds what `Backbone` needs of a model, whichever library loaded it.

    Attributes:
        network: The module that holds the weights.
        features: Maps normalised `(B, 3, side, side)` images to features.
        side: The height and width of the network's input, in pixels.
        patch_size: The side of a vision transformer's patches. It is ignored unless it is an integer.
        colours: The normalised values of a black, a red, a green and a blue pixel, of shape `(4, 3)`.
            Normalisation is an affine map of each pixel, so these four determine it.
        library_version: The version of timm or transformers.
    """

    network: nn.Module
    features: Callable[[Tensor], Tensor]
    side: int
    patch_size: object
    colours: Tensor
    library_version: str


class Backbone(nn.Module):
    """Extracts features from images with a frozen, pretrained timm or transformers model.

    Each image is resized to a square, without cropping, and normalised as the model expects. A timm model
    gives the input of its classifier. A transformers model gives its pooled output. If it has no trained
    pooler, it gives its class token or, lacking that too, the mean of its last layer.

    The weights never train, and `state_dict()` leaves them out. Pass a backbone to `QuadraticEnergy` or
    `BackboneEnergy` to learn on its features. It needs the `hub` extra.

    Args:
        source: The name of a model on the Hugging Face hub, such as "timm/resnet18.a1_in1k" or
            "facebook/dinov2-small", or a folder that holds such a model.
        side: The height and width to which images are resized, from 1 to 1024 pixels. The default is the
            model's own input size. For a vision transformer it must be a multiple of the patch size.
        precision: `float32`, `bfloat16`, or `auto`, which takes bfloat16 on a machine without a CUDA card
            whose processor has instructions for it. bfloat16 moves the features by about 2% of their norm.

    Attributes:
        precision: The precision in which the network computes, which is `float32` or `bfloat16`.
        size: The number of features of one image.
        digest: A hash of the model's weights and configuration files.
        key: A hash of everything that determines an image's features. It names the feature cache.

    Example:
        >>> backbone = Backbone("timm/resnet18.a1_in1k", side=64)  # doctest: +SKIP
        >>> backbone(torch.rand(2, 3, 32, 32)).shape  # doctest: +SKIP
        torch.Size([2, 512])
    """

    def __init__(self, source: str, side: int | None = None, precision: Precision = "float32") -> None:
        super().__init__()
        self.precision = resolve_precision(precision)
        if side is not None and not 1 <= side <= MAX_SIDE:
            raise InputError(f"a backbone's input size must be from 1 to {MAX_SIDE} pixels, not {side}")
        folder = hub.model_folder(source, "backbone")
        self.source = source
        self.digest = hub.model_digest(folder)
        try:
            # Building a network draws random weights, which must not advance the caller's generator.
            with torch.random.fork_rng(devices=[]):
                self._model = _load_model(folder, side)
                self.side = self._model.side
                ramp = torch.linspace(0, 1, 256).view(1, 1, 16, 16)
                first, second = self._features(ramp.expand(2, -1, -1, -1), "float32")
            pretrained.require_repeatable(first, second)
        except InputError:
            raise
        except Exception as error:  # Both libraries raise many types of error for an unsuitable model.
            raise InputError(f"{source} cannot serve as a backbone: {hub.summarise_error(error)}") from None
        self.size = len(first)
        identity = repr((self.digest, self.side, self.precision, self._model.library_version, SOURCE_CODE))
        self.key = hashlib.sha256(identity.encode()).hexdigest()[:16]

    def __reduce__(self) -> tuple[type, tuple[str, int, str]]:
        """Pickle only the arguments, so that unpickling loads the model again."""
        return Backbone, (self.source, self.side, self.precision)

    def encode(self, images: Tensor) -> Tensor:
        """Compute the `(B, size)` features of uint8 `(B, H, W, C)` images."""
        return self(images.permute(0, 3, 1, 2) / 255)

    def forward(self, x: Tensor) -> Tensor:
        """Compute the features of a batch of images, without gradients.

        Args:
            x: Images of shape `(B, C, H, W)` in [0, 1], with one or three channels.

        Returns:
            The float32 features, of shape `(B, size)`, on the device of `x`.
        """
        return self._features(x, self.precision)

    @torch.no_grad()
    def _features(self, x: Tensor, precision: str) -> Tensor:
        self._model.network.to(x.device)
        colours = self._model.colours.to(x.device)
        black, primaries = colours[0], colours[1:]
        batch_pixels = CPU_BATCH_PIXELS if x.is_cpu else ACCELERATOR_BATCH_PIXELS
        batch_size = max(batch_pixels // self.side**2, 1)
        features = []
        # Runs share the cached features, so the precision of a run's training must not affect them.
        with torch.autocast(x.device.type, enabled=False):
            for batch in x.float().expand(-1, 3, -1, -1).split(batch_size):
                resized = functional.interpolate(batch, self.side, mode="bicubic", antialias=True)
                pixels = resized.clamp_(0, 1).permute(0, 2, 3, 1)
                normalised = pixels @ (primaries - black) + black
                with computing_in(precision, x.device):
                    batch_features = self._model.features(normalised.permute(0, 3, 1, 2))
                # A class token is a view, which would keep all the other tokens in memory.
                features.append(batch_features.flatten(1).to(torch.float32, copy=True))
        return torch.cat(features)


def _load_model(folder: Path, side: int | None) -> _LoadedModel:
    """Load a model with the library that saved it, and freeze it."""
    if hub.is_timm_model(folder):
        model = _load_timm_model(folder, side)
    else:
        model = _load_transformers_model(folder, side)
    if isinstance(model.patch_size, int) and model.side % model.patch_size != 0:
        raise ValueError(
            f"it splits images into patches of {model.patch_size} pixels, so its input size must be a "
            f"multiple of {model.patch_size}, not {model.side}"
        )
    model.network.requires_grad_(False).eval()
    return model


def _load_timm_model(folder: Path, side: int | None) -> _LoadedModel:
    timm = hub.import_extra("timm", "this backbone")
    config = json.loads((folder / hub.CONFIG_FILE).read_bytes())
    # Only a model with a fixed input size, such as a vision transformer, has to be built for another size.
    has_fixed_size = config.get("pretrained_cfg", config).get("fixed_input_size")
    img_size = side if has_fixed_size else None
    # The classifier is removed after loading: with num_classes=0, timm would leave missing weights random.
    network = timm.create_model(f"local-dir:{folder}", pretrained=True, img_size=img_size)
    network.reset_classifier(0)

    preprocessing = timm.data.resolve_model_data_config(network)
    black_red_green_blue = torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]])
    mean, deviation = torch.tensor(preprocessing["mean"]), torch.tensor(preprocessing["std"])
    patch_size = getattr(getattr(network, "patch_embed", None), "patch_size", None)
    if isinstance(patch_size, tuple):
        patch_size = patch_size[0]
    return _LoadedModel(
        network=network,
        features=network,
        side=side or preprocessing["input_size"][-1],
        patch_size=patch_size,
        colours=(black_red_green_blue - mean) / deviation,
        library_version=timm.__version__,
    )


def _load_transformers_model(folder: Path, side: int | None) -> _LoadedModel:
    transformers = hub.import_extra("transformers", "this backbone")
    model = pretrained.TransformersModel(transformers, folder, token_pooling="class_token")
    # Some processors also swap channels or add offsets, so the normalisation is measured on plain images
    # instead of being read from the processor's settings. Pillow calls pure green "lime".
    plain_images = [Image.new("RGB", (64, 64), colour) for colour in ("black", "red", "lime", "blue")]
    processed = model.processor(plain_images, return_tensors="pt")["pixel_values"].float()
    height, width = processed.shape[2:]
    side = side or width
    return _LoadedModel(
        network=model.network,
        features=partial(model.features, resized=side != width),
        side=side,
        patch_size=getattr(model.network.config, "patch_size", None),
        colours=processed[:, :, height // 2, width // 2],
        library_version=transformers.__version__,
    )
