"""A pretrained timm or transformers model as a frozen trunk. Any edit here outdates its cached features."""

import ast
import hashlib
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from ebmlab.errors import InputError
from ebmlab.files import hub

MAX_SIDE = 1024
CPU_PIXELS = 2**18  # of a batch
ACCELERATOR_PIXELS = 2**22
CODE = ast.unparse(ast.parse(Path(__file__).read_bytes()))  # as it was when loaded, without comments


@dataclass(frozen=True)
class _Loaded:
    network: nn.Module
    features: Callable[[Tensor], Tensor]
    side: int
    patch: object  # the side of a transformer's patches, if it says so
    colours: Tensor  # `(4, 3)`: what the network is given for black, red, green and blue
    version: str


class Backbone(nn.Module):
    """Maps images `(B, 1 or 3, H, W)` in [0, 1] to `(B, size)` features, by a hub model or its folder.

    The whole image is scaled to `side` pixels square, by default the model's own, and normalised as the
    model expects. Its weights are in no `state_dict()`, and never train: `digest` says which they are.
    """

    def __init__(self, source: str, side: int | None = None) -> None:
        super().__init__()
        if side is not None and not 1 <= side <= MAX_SIDE:
            raise InputError(f"a backbone's images must be from 1 to {MAX_SIDE} pixels a side, not {side}")
        folder = hub.model_folder(source, "backbone")
        self.source, self.digest = source, hub.model_digest(folder)
        try:
            is_timm = "architecture" in json.loads((folder / "config.json").read_bytes())
            with torch.random.fork_rng(devices=[]):
                self._loaded = loaded = (_timm_model if is_timm else _transformers_model)(folder, side)
                self.side = loaded.side
                if isinstance(loaded.patch, int) and self.side % loaded.patch:
                    raise ValueError(
                        f"its patches of {loaded.patch} pixels do not fill a side of {self.side}"
                    )
                loaded.network.requires_grad_(False).eval()
                first, second = self(torch.linspace(0, 1, 256).view(1, 1, 16, 16).expand(2, -1, -1, -1))
            if not (first - second).norm() <= 1e-3 * first.norm():
                raise ValueError("its features are not finite, or random as a masked autoencoder's are")
        except InputError:
            raise
        except Exception as error:  # both libraries report a model that does not fit in many types
            raise InputError(f"{source} cannot serve as a backbone: {hub.cause(error)}") from None
        self.size = len(first)
        facts = repr((self.digest, self.side, loaded.version, CODE))
        self.key = hashlib.sha256(facts.encode()).hexdigest()[:16]  # of all that decides an image's features

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return Backbone, (self.source, self.side)

    def encode(self, images: Tensor) -> Tensor:
        """Of uint8 `(B, H, W, C)` images."""
        return self(images.permute(0, 3, 1, 2) / 255)

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        self._loaded.network.to(x.device)
        colours = self._loaded.colours.to(x.device)
        count = max((CPU_PIXELS if x.is_cpu else ACCELERATOR_PIXELS) // self.side**2, 1)
        features = []
        with torch.autocast(x.device.type, enabled=False):  # runs of every precision share the features
            for part in x.float().expand(-1, 3, -1, -1).split(count):
                scaled = functional.interpolate(part, self.side, mode="bicubic", antialias=True).clamp_(0, 1)
                normalised = scaled.permute(0, 2, 3, 1) @ (colours[1:] - colours[0]) + colours[0]
                features.append(self._loaded.features(normalised.permute(0, 3, 1, 2)).flatten(1).clone())
        return torch.cat(features)


def _timm_model(folder: Path, side: int | None) -> _Loaded:
    timm = hub.extra("timm", "this backbone")
    settings = json.loads((folder / "config.json").read_bytes())
    resized = side and settings.get("pretrained_cfg", settings).get("fixed_input_size")
    # With num_classes=0, timm would leave any missing weights random.
    network = timm.create_model(f"local-dir:{folder}", pretrained=True, img_size=side if resized else None)
    network.reset_classifier(0)
    data = timm.data.resolve_model_data_config(network)
    colours = (torch.eye(4)[:, 1:] - torch.tensor(data["mean"])) / torch.tensor(data["std"])
    embedding = getattr(network, "patch_embed", None)
    patch = getattr(embedding, "patch_size", None)
    patch = patch[0] if isinstance(patch, tuple) else patch
    return _Loaded(network, network, side or data["input_size"][-1], patch, colours, timm.__version__)


def _transformers_model(folder: Path, side: int | None) -> _Loaded:
    """Its pooled output. With no trained pooler, its class token or else the mean of its last layer."""
    transformers = hub.extra("transformers", "this backbone")
    options: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
    with hub.quiet(transformers.logging):
        processor = transformers.AutoImageProcessor.from_pretrained(folder, **options)
        whole, loading = transformers.AutoModel.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, **options
        )
    missing = sorted(loading["missing_keys"])  # which it has filled in at random
    if untrained := [name for name in missing if "pooler" not in name]:
        raise ValueError(f"it has no weights for {untrained[0]}")
    network = getattr(whole, "vision_model", whole)  # of a model of images and text
    # Asked and not read, since processors also swap channels and add offsets.
    plain = [Image.new("RGB", (64, 64), colour) for colour in ("black", "red", "lime", "blue")]
    prepared = processor(plain, return_tensors="pt")["pixel_values"].float()
    height, width = prepared.shape[2:]
    resizing = {"interpolate_pos_encoding": True}
    if side in (None, width) or not resizing.keys() <= inspect.signature(network.forward).parameters.keys():
        resizing = {}
    has_class_token = any(name.endswith("cls_token") for name, _ in network.named_parameters())

    def features(x: Tensor) -> Tensor:
        output = network(pixel_values=x, **resizing)
        if not missing and output.get("pooler_output") is not None:
            return output["pooler_output"]
        hidden = output["last_hidden_state"]
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        return hidden[:, 0] if has_class_token else hidden.mean(1)

    colours, patch = prepared[:, :, height // 2, width // 2], getattr(network.config, "patch_size", None)
    return _Loaded(network, features, side or width, patch, colours, transformers.__version__)
