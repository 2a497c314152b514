"""Turn images and tables into wandb's own types."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

MIN_HEAT_MAP_PIXELS = 256


def as_uint8_image(image: Any, channels_first: bool | None = None) -> Any:
    """Copy a tensor or an array into a uint8 array of shape (H, W) or (H, W, C). Return others unchanged.

    By default a tensor is taken as (C, H, W) and an array as (H, W, C), as `wandb.Image` takes them. Floats
    within [0, 1] or [-1, 1] are stretched to [0, 255], because wandb would round them down to black.
    """
    is_tensor = hasattr(image, "detach")
    if is_tensor:
        image = image.detach().cpu()
        image = (image.float() if image.is_floating_point() else image).numpy()
    if not isinstance(image, np.ndarray):
        return image
    if channels_first is None:
        channels_first = is_tensor
    if channels_first and image.ndim >= 3:
        image = np.moveaxis(image, -3, -1)
    if image.dtype.kind in "fb":
        image = np.nan_to_num(image.astype(np.float64))
        if np.all(np.abs(image) <= 1):
            image = 127.5 * (image + 1) if np.any(image < 0) else 255 * image
        image = image.round()
    return image.clip(0, 255).astype(np.uint8)


def heat_map(values: np.ndarray) -> np.ndarray:
    """Draw an (H, W) grid of values as RGB pixels, with its first row at the bottom as in the reports."""
    from matplotlib import colormaps, colors

    pixels = colormaps["viridis"](colors.Normalize()(np.ma.masked_invalid(values[::-1])), bytes=True)
    scale = max(1, MIN_HEAT_MAP_PIXELS // len(values))
    return np.asarray(pixels)[..., :3].repeat(scale, axis=0).repeat(scale, axis=1)


def wandb_images(images: Sequence[Any], options: Mapping[str, Sequence[Any]]) -> Any:
    """Return a `wandb.Image`, or a list if there are several. Each option has a value for each image."""
    import wandb

    converted = [
        wandb.Image(
            str(image) if isinstance(image, Path) else image,
            **{name: values[index] for name, values in options.items()},
        )
        for index, image in enumerate(images)
    ]
    return converted[0] if len(converted) == 1 else converted


def wandb_object(kind: str, *arguments: Any, **options: Any) -> Any:
    """Build one of wandb's types, such as "Table". wandb is imported only here, on its own thread."""
    import wandb

    return getattr(wandb, kind)(*arguments, **options)
