"""Image models from the Hugging Face hub or from a folder, through the `hub` extra."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from ebmlab.data.digest import digest
from ebmlab.errors import InputError, MissingDataError
from ebmlab.network import offline


class HubModel(nn.Module):
    """Maps `(B, 1 or 3, height, width)` uint8 images, prepared by the model's own processor, to features.

    They are its pooled output; or, if it has no trained pooler, the mean of its last hidden state.
    """

    def __init__(self, source: str) -> None:
        super().__init__()
        try:
            import transformers
        except ImportError:
            raise InputError(
                f"the extractor {source} needs the hub extra: in ebmlab's folder, pip install '.[hub]'"
            ) from None
        local = Path(source).expanduser()
        folder = local if local.is_dir() else _fetch(source)
        options: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
        try:
            self.processor = transformers.AutoImageProcessor.from_pretrained(folder, **options)
            with _quiet(transformers.logging):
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
            raise InputError(f"{source} cannot serve as an image extractor: {_cause(error)}") from None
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


def _fetch(name: str) -> Path:
    """The model's folder in the hub's cache. A cached model is used as it is, so that scores stay put."""
    from huggingface_hub import snapshot_download

    cause = "it is not in the hub's cache, and EBMLAB_OFFLINE is set"
    for cached in (True,) if offline() else (True, False):
        for weights in ("model*.safetensors", "pytorch_model*.bin"):
            files = ["config.json", "*processor_config.json", "*.index.json", weights]
            try:
                folder = Path(snapshot_download(name, allow_patterns=files, local_files_only=cached))
            except Exception as error:  # of the hub, the cache or the connection
                cause = cause if cached else _cause(error)
                continue
            if any(folder.glob(weights)) and any(folder.glob("*processor_config.json")):
                return folder
            cause = cause if cached else "it has no image processor or no weights"
    raise MissingDataError(f"the extractor {name} is no folder, and cannot be had from the hub: {cause}")


@contextmanager
def _quiet(logging: ModuleType) -> Iterator[None]:
    """Each run of a study loads the model twice, and would print a bar and a list of unused heads."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
