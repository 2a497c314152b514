"""This experiment generates images, as Laakom et al. do on MNIST. Its training step is in density.py."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ebmlab.data.images import PIXEL_RANGE, ImageSet, LabelledImages, to_bytes, to_pixels
from ebmlab.errors import InputError, require_positive
from ebmlab.experiments.density import DENSITY_KINDS, VALIDATION_BATCH, Density, Rows
from ebmlab.randomness import seeded, stream
from ebmlab.store.records import CurveRow
from ebmlab.training.checkpoints import State
from ebmlab.training.steps import Data

MAX_SNAPSHOTS = 100
AVERAGED_IMAGES = 4096  # at most this many give the mean image and the principal components
MAX_COMPONENTS = 64
Images = ImageSet | LabelledImages


@dataclass(eq=False, repr=False, kw_only=True)
class Generation(Density[Images]):
    """Trains an energy on images, and keeps the weights of the epoch that validation selects.

    The defaults are the paper's protocol. configs/module/images.yaml explains each setting.
    """

    kinds: ClassVar = {"data": ("image data", "labelled images"), **DENSITY_KINDS}
    scoring: ClassVar = "ebmlab.scoring.images.ImageScoring"
    bounds: ClassVar = PIXEL_RANGE

    decay: float = 0.97
    epoch_steps: int = 468
    data_noise: float = 0.005
    select: Literal["validation", "last"] = "validation"
    snapshots: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(epoch_steps=self.epoch_steps, decay=self.decay)
        if self.data_noise < 0:
            raise InputError(f"data_noise must not be negative, but is {self.data_noise}")
        if not 0 <= self.snapshots <= MAX_SNAPSHOTS:
            raise InputError(f"snapshots must be from 0 to {MAX_SNAPSHOTS}, not {self.snapshots}")
        self.selected = copy.deepcopy(self.energy)
        self.selected_step = nn.Buffer(torch.tensor(0))
        self.best_gap = nn.Buffer(torch.tensor(-math.inf))
        self._epoch_ends = {*range(self.epoch_steps, self.steps, self.epoch_steps), self.steps}

    @classmethod
    def sizes_of(cls, dataset: Images) -> dict[str, Any]:
        images = without_labels(dataset)
        # The paper sums over its whole training set, from which we hold out the validation split.
        examples = len(images.train) + len(images.validation)
        return {"input_shape": tuple(images.train.shape[1:]), "dataset_size": examples}

    def splits(self, dataset: Images) -> ImageSet:
        return without_labels(dataset)

    def datamodule(self, dataset: Images, needed: Mapping[str, State]) -> Data:
        images = without_labels(dataset)
        rows = self.rows_of(images.train)
        averaged = to_pixels(images.train[:: math.ceil(len(images.train) / AVERAGED_IMAGES)])
        self._chain_start = {"mean_image": averaged.mean(0)}
        if hasattr(self.sampler, "denoise"):
            self._chain_start["components"] = principal_components(averaged)

        def batch(step: int) -> Tensor:
            pixels = to_pixels(rows(step))
            generator = stream(self.seed, "data noise", step, pixels.device)
            noise = torch.randn(pixels.shape, generator=generator, device=pixels.device)
            return (pixels + self.data_noise * noise).clamp(*PIXEL_RANGE)

        return Data(self.steps, batch, images.validation.split(VALIDATION_BATCH))

    def rate_at(self, initial: float, step: int) -> float:
        return super().rate_at(initial, step) * self.decay ** (step // self.epoch_steps)

    def on_train_batch_end(self, outputs: object, batch: object, step: int) -> None:
        super().on_train_batch_end(outputs, batch, step)
        if self.ends_a_part(step, self.snapshots):
            self.history.setdefault("snapshots", {})[step + 1] = copy.deepcopy(self.averaged.state_dict())

    def validation_steps(self) -> set[int]:
        return self._epoch_ends

    def validation_step(self, real: Tensor) -> None:
        super().validation_step(to_pixels(real))

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        if self.select == "last" or self._gap > self.best_gap:
            self.selected.load_state_dict(self.averaged.state_dict())
            self.best_gap.fill_(self._gap)
            self.selected_step.fill_(self.trainer.fit_loop.batch_idx + 1)
        if hasattr(self.sampler, "temperature"):
            self.log("temperature", self.sampler.temperature)
        self.log_image("buffer", tile(self._newest_samples(64), 8))

    def model(self, curves: Sequence[CurveRow]) -> State:
        return super().model(curves) | {
            "energy": self.selected.state_dict(),
            "buffer": self._newest_samples(self.buffer_size),
            **self._chain_start,
            "selected_step": int(self.selected_step),
        }

    def _newest_samples(self, count: int) -> Tensor:
        """Return the replay buffer's latest samples as uint8 images, denoised if the sampler can do that."""
        newest = Rows(self.buffer.newest(count), self.buffer.newest_conditions(count))
        samples = newest.x
        if hasattr(self.sampler, "denoise"):
            size = self.batch_size
            batches = [newest.select(slice(first, first + size)) for first in range(0, len(samples), size)]
            samples = torch.cat(
                [self.sampler.denoise(self.averaged, batch.x, **batch.keyword()) for batch in batches]
            )
        return to_bytes(samples.clamp(*PIXEL_RANGE))


def principal_components(images: Tensor) -> Tensor:
    """Return the directions in which the images vary most, each scaled by the standard deviation along it."""
    rows = images.flatten(1)
    with seeded(0, "principal components"):
        _, singular_values, axes = torch.pca_lowrank(rows, min(MAX_COMPONENTS, *rows.shape), niter=4)
    return (axes * singular_values / math.sqrt(len(rows))).T.reshape(-1, *images.shape[1:])


def without_labels(dataset: Images) -> ImageSet:
    """Return any images as the three unlabelled splits that generation uses."""
    if not isinstance(dataset, LabelledImages):
        return dataset
    images = ImageSet.without_labels(dataset)
    return replace(images, pixel_ranges=dataset.pixel_ranges, background=dataset.background)


def tile(images: Tensor, columns: int) -> NDArray[Any]:
    """Arrange uint8 `(n, channels, height, width)` images in one RGB picture, with white gutters."""
    framed = nn.functional.pad(images, (1, 1, 1, 1, 0, 0, 0, -len(images) % columns), value=255)
    _, channels, height, width = framed.shape
    sheet = framed.view(-1, columns, channels, height, width).permute(0, 3, 1, 4, 2)
    return sheet.reshape(-1, columns * width, channels).expand(-1, -1, 3).contiguous().numpy()
