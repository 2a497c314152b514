"""Load an image model with transformers, and pool its output into one feature vector for each image.

Continual learning's backbones and the image metrics' extractors both load their models here.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import Tensor

TokenPooling = Literal["mean", "class_token"]

# Two copies of one image may get features that differ by this share of their norm, through rounding.
REPEATABILITY_TOLERANCE = 1e-3


class TransformersModel:
    """Hold a transformers image model, in float32, together with its image processor.

    An image's features are the model's pooled output if it has a trained pooler. Otherwise a feature map
    is averaged over space, and a sequence of tokens is pooled as `token_pooling` says.

    Loading never runs code from the folder, and fails if any weight outside the pooler is missing.

    Args:
        transformers: The transformers package, as `hub.import_extra` returns it.
        folder: The model's files, as `hub.model_folder` returns them.
        token_pooling: "mean" averages all tokens. "class_token" takes the class token, and averages
            only if the model has none.

    Attributes:
        processor: The model's own preprocessing.
        whole: The model as it was stored. For a model such as CLIP, this includes the text encoder.
        network: The part of `whole` that encodes images, in evaluation mode.
        missing_weights: The names of the pooler's weights that were not stored, and so are random.
    """

    def __init__(self, transformers: ModuleType, folder: Path, token_pooling: TokenPooling) -> None:
        import torch

        options: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
        with _quiet(transformers.logging):
            self.processor = transformers.AutoImageProcessor.from_pretrained(folder, **options)
            self.whole, loading_info = transformers.AutoModel.from_pretrained(
                folder, dtype=torch.float32, output_loading_info=True, **options
            )
        # transformers initialises missing weights at random, and only warns about it.
        self.missing_weights = sorted(loading_info["missing_keys"])
        for name in self.missing_weights:
            if "pooler" not in name:
                raise ValueError(f"it has no weights for {name}")

        self.network = getattr(self.whole, "vision_model", self.whole).eval()
        has_class_token = any(name.endswith("cls_token") for name, _ in self.network.named_parameters())
        self._takes_class_token = token_pooling == "class_token" and has_class_token
        self._can_resize = "interpolate_pos_encoding" in inspect.signature(self.network.forward).parameters

    def features(self, pixel_values: "Tensor", resized: bool = False) -> "Tensor":
        """Compute the `(B, D)` features of `(B, 3, H, W)` images that are already preprocessed.

        Pass `resized=True` if the images are not of the processor's size. A model that offers to
        interpolate its position embeddings is then asked to do so.
        """
        if resized and self._can_resize:
            output = self.network(pixel_values=pixel_values, interpolate_pos_encoding=True)
        else:
            output = self.network(pixel_values=pixel_values)
        if not self.missing_weights and output.get("pooler_output") is not None:
            return output["pooler_output"].flatten(1)
        hidden = output["last_hidden_state"]
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        if self._takes_class_token:
            return hidden[:, 0]
        return hidden.mean(1)


def require_repeatable(first: "Tensor", second: "Tensor") -> None:
    """Raise `ValueError` unless the features of two copies of one image are finite and agree."""
    if not (first.isfinite().all() and second.isfinite().all()):
        raise ValueError("its features are not finite")
    if (first - second).norm() > REPEATABILITY_TOLERANCE * first.norm():
        raise ValueError("its features are random, as those of a masked autoencoder are")


@contextmanager
def _quiet(logging: ModuleType) -> Iterator[None]:
    """Silence transformers, which would print a progress bar and list unused heads in every run."""
    verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()
