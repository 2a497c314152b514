"""Define Li et al.'s convolutional trunks, and the base classes of energies whose trunk is frozen.

A trunk is the part of a label energy that maps an image to features, before the label is used.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import ceil
from pathlib import Path
from typing import ClassVar, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from ebmlab.continual.backbones import Backbone
from ebmlab.continual.feature_cache import FeatureCache
from ebmlab.continual.pooling import pooled_convolution
from ebmlab.errors import InputError, require_positive
from ebmlab.randomness import stream

ImageShape = tuple[int, int, int]  # Channels, height and width.
BatchNormMode = Literal["evaluation", "training"]

# These are the means and standard deviations of the RGB channels with which the trunks standardise images.
CIFAR10_MEAN = (0.4914, 0.4822, 0.4465)
CIFAR10_STATISTICS = (CIFAR10_MEAN, (0.2023, 0.1994, 0.2010))
CIFAR100_STATISTICS = ((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2761))

MAX_TRUNK_FEATURES = 65_536
# On the CPU, `PooledTrunk` takes as many images at a time as give this many activations in its first layer.
CHUNK_ACTIVATIONS = 2**20
# A frozen trunk encodes this many images at a time.
ENCODING_BATCH = 100
# The centre and scale of frozen features are estimated from this many images.
SCALING_IMAGES = 500


def to_unit_range(images: Tensor) -> Tensor:
    """Convert uint8 `(B, H, W, C)` images to float `(B, C, H, W)` in [0, 1], with channels last in memory."""
    return images.permute(0, 3, 1, 2) / 255


class Standardise(nn.Module):
    """Subtracts fixed RGB means and divides by fixed deviations. Grey images come out with three channels."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: Sequence[float], deviation: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1), persistent=False)
        self.register_buffer("deviation", torch.tensor(deviation).view(3, 1, 1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.deviation).contiguous(memory_format=torch.channels_last)


class PooledTrunk(nn.Module):
    """Maps `(B, C, H, W)` images in [0, 1] to `(B, size)` features, as Li et al.'s CIFAR-10 trunk does.

    It has two blocks, with `channels` and twice as many channels. Each is a padded 3 × 3 convolution, an
    unpadded one and 2 × 2 max pooling, with a ReLU after each convolution.
    """

    def __init__(self, image_shape: ImageShape, channels: int) -> None:
        super().__init__()
        require_positive(channels=channels)
        _, height, width = image_shape
        output_height, output_width = _side_after_two_blocks(height), _side_after_two_blocks(width)
        if min(output_height, output_width) < 1:
            raise InputError(f"this network needs images of at least 10 × 10 pixels, not {height} × {width}")
        self.size = _checked_size(2 * channels * output_height * output_width, image_shape)
        self.standardise = Standardise(*CIFAR10_STATISTICS)
        widths = pairwise((3, channels, channels, 2 * channels, 2 * channels))
        self.convolutions = nn.ModuleList(nn.Conv2d(inputs, outputs, 3) for inputs, outputs in widths)
        self.chunk = max(CHUNK_ACTIVATIONS // (channels * height * width), 1)

    def forward(self, x: Tensor) -> Tensor:
        # The activations of a whole batch would not fit in the CPU's cache.
        chunks = x.split(self.chunk if x.is_cpu else len(x))
        return torch.cat([self._features(chunk) for chunk in chunks])

    def _features(self, x: Tensor) -> Tensor:
        x = self.standardise(x)
        layers = list(self.convolutions)
        for first, second in (layers[:2], layers[2:]):
            # Pooling would drop the last row or column of an odd side. Leaving out that side's final
            # padding avoids computing it.
            right = 1 if x.shape[3] % 2 == 0 else 0
            bottom = 1 if x.shape[2] % 2 == 0 else 0
            x = functional.pad(x, (1, right, 1, bottom))
            # ReLU commutes with max pooling, and has a quarter as many values to process after it.
            x = pooled_convolution(first(x), second).relu_()
        return x.flatten(1)


def _side_after_two_blocks(side: int) -> int:
    """Follow a side through `PooledTrunk`, each of whose blocks trims two pixels and then halves it."""
    return ((side - 2) // 2 - 2) // 2


class StridedTrunk(nn.Module):
    """Maps `(B, C, H, W)` images in [0, 1] to `(B, size)` features, as Li et al.'s CIFAR-100 trunk does.

    It has five 3 × 3 convolutions. The first has `channels` channels, and each later one doubles them and
    has a stride of 2. Batch norm and a ReLU follow all but the last. `statistics` holds the means and the
    deviations with which the images are standardised.
    """

    def __init__(
        self,
        image_shape: ImageShape,
        channels: int,
        statistics: tuple[tuple[float, ...], tuple[float, ...]] = CIFAR100_STATISTICS,
    ) -> None:
        super().__init__()
        require_positive(channels=channels)
        self.channels = channels
        _, height, width = image_shape
        widths = [channels, 2 * channels, 4 * channels, 8 * channels, 16 * channels]
        self.size = _checked_size(widths[-1] * ceil(height / 16) * ceil(width / 16), image_shape)
        layers: list[nn.Module] = [Standardise(*statistics)]
        for index, (inputs, outputs) in enumerate(pairwise([3, *widths])):
            layers.append(nn.Conv2d(inputs, outputs, 3, stride=1 if index == 0 else 2, padding=1))
            if index < len(widths) - 1:
                layers += [nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
        self.layers = nn.Sequential(*layers, nn.Flatten())

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


def _checked_size(size: int, image_shape: ImageShape) -> int:
    if size > MAX_TRUNK_FEATURES:
        raise InputError(
            f"images of shape {image_shape} give this trunk {size} features; the limit is "
            f"{MAX_TRUNK_FEATURES}. Use smaller images or fewer channels."
        )
    return size


class FrozenTrunkEnergy(nn.Module):
    """Computes a label energy as `head(trunk(x), labels)`, with a trunk whose weights never train.

    A learner can therefore compute each image's features once, and call only `head` afterwards. A subclass
    implements `head`, and also `prepare` if its trunk must be fitted to the first task.

    Args:
        trunk: Maps images `(B, C, H, W)` in [0, 1] to features `(B, D)`.
        batch_norm: The mode of the trunk's batch norm. "evaluation" keeps the pretrained statistics, so
            features can be cached. "training" follows Li et al.'s code: training uses each batch's own
            statistics, and testing uses running statistics that keep adapting to the stream.

    Attributes:
        follows_stream: Whether the trunk's batch norm statistics keep adapting during training.
        cache_dir: If this is set and the trunk is a `Backbone`, `encode` caches features on disk there.
    """

    kind: ClassVar[str] = "label energy"

    def __init__(self, trunk: nn.Module, batch_norm: BatchNormMode = "evaluation") -> None:
        super().__init__()
        if batch_norm not in ("evaluation", "training"):
            raise InputError(f"batch_norm must be evaluation or training, not {batch_norm!r}")
        self.follows_stream = batch_norm == "training"
        self.trunk = trunk.requires_grad_(False).train(self.follows_stream)
        self.cache_dir: Path | None = None

    def train(self, mode: bool = True) -> Self:
        """Set the training mode, but leave the trunk in evaluation mode unless `batch_norm` is "training".

        Args:
            mode: True for training mode, and False for evaluation mode.

        Returns:
            This energy.
        """
        super().train(mode)
        self.trunk.train(mode and self.follows_stream)
        return self

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        """Compute the energy of each image with each of its candidate labels.

        Args:
            x: Images of shape `(B, C, H, W)`, in [0, 1].
            labels: K candidate labels for each image, as an int64 tensor of shape `(B, K)`.

        Returns:
            The energies, of shape `(B, K)`. A lower energy means a likelier label.
        """
        return self.head(self.trunk(x), labels)

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        """Compute the trunk's `(N, D)` features of uint8 `(N, H, W, C)` images, on the images' device."""
        trunk, device = self.trunk, images.device
        if self.cache_dir is not None and isinstance(trunk, Backbone):
            cache = FeatureCache(self.cache_dir / "backbones" / f"{trunk.key}.sqlite")
            return cache(images, lambda missing: trunk.encode(missing.to(device))).to(device)
        # The result is filled in place, because concatenating the batches would need twice the memory.
        features = torch.empty(0)
        for start in range(0, len(images), ENCODING_BATCH):
            batch = trunk(to_unit_range(images[start : start + ENCODING_BATCH]))
            if start == 0:
                features = batch.new_empty(len(images), *batch.shape[1:])
            features[start : start + ENCODING_BATCH] = batch
        return features

    def head(self, features: Tensor, labels: Tensor) -> Tensor:
        """Compute the energies from features that the trunk has already computed.

        Args:
            features: The trunk's output, of shape `(B, D)`.
            labels: K candidate labels for each image, as an int64 tensor of shape `(B, K)`.

        Returns:
            The energies, of shape `(B, K)`.
        """
        raise NotImplementedError

    def prepare(self, first_task: Tensor, seed: int) -> None:
        """Make the trunk ready for training, given the first task's uint8 `(N, H, W, C)` images."""


class BackboneEnergy(FrozenTrunkEnergy):
    """Trains any label energy on the features of a frozen, pretrained `Backbone`.

    The features are centred and scaled with statistics from the first task. The energy then receives them
    as images of shape `(B, backbone.size, 1, 1)`.

    Args:
        backbone: The pretrained model.
        energy: A label energy that was built for the image shape `(backbone.size, 1, 1)`.

    Example:
        >>> from ebmlab.continual import GatedMlpEnergy
        >>> backbone = Backbone("timm/resnet18.a1_in1k", side=64)  # doctest: +SKIP
        >>> energy = BackboneEnergy(backbone, GatedMlpEnergy((backbone.size, 1, 1), 10))  # doctest: +SKIP
        >>> energy(torch.rand(5, 3, 32, 32), torch.randint(10, (5, 2))).shape  # doctest: +SKIP
        torch.Size([5, 2])
    """

    centre: Tensor
    scale: Tensor

    def __init__(self, backbone: Backbone, energy: nn.Module) -> None:
        super().__init__(backbone)
        self.top = energy
        self.register_buffer("centre", torch.zeros(backbone.size))
        self.register_buffer("scale", torch.tensor(1.0))

    def head(self, features: Tensor, labels: Tensor) -> Tensor:
        """Compute the energies from features that the trunk has already computed.

        Args:
            features: The trunk's output, of shape `(B, D)`.
            labels: K candidate labels for each image, as an int64 tensor of shape `(B, K)`.

        Returns:
            The energies, of shape `(B, K)`.
        """
        standardised = (features - self.centre) / self.scale
        return self.top(standardised[:, :, None, None], labels)

    def prepare(self, first_task: Tensor, seed: int) -> None:
        """Fit the features' centre and scale to the first task's uint8 images."""
        features = self.encode(scaling_sample(first_task, seed).to(self.centre.device))
        fit_scale(features, self.centre, self.scale)


def scaling_sample(images: Tensor, seed: int) -> Tensor:
    """Choose the random subset of images whose features `fit_scale` is given."""
    return images[torch.randperm(len(images), generator=stream(seed, "feature scale"))[:SCALING_IMAGES]]


def fit_scale(features: Tensor, centre: Tensor, scale: Tensor) -> None:
    """Write the mean of `(N, D)` features into `centre`, and one deviation for all of them into `scale`."""
    centre.copy_(features.mean(0))
    deviation = float((features - centre).square().mean().sqrt())
    scale.fill_(1.0 if deviation == 0 else deviation)


class PretrainedTrunkEnergy(FrozenTrunkEnergy):
    """Computes a label energy on a frozen `StridedTrunk`, whose weights come from a `Pretraining`."""

    pretrained: Tensor  # Whether the weights have been loaded. It is a buffer, so checkpoints keep it.

    def __init__(self, trunk: StridedTrunk, batch_norm: BatchNormMode = "evaluation") -> None:
        super().__init__(trunk, batch_norm)
        self.channels = trunk.channels
        self.register_buffer("pretrained", torch.tensor(False))

    def load_trunk(self, pretraining_state: Mapping[str, Tensor]) -> None:
        """Load the trunk's weights. Training refuses to start without them.

        Args:
            pretraining_state: The `state_dict()` of a `Pretraining` with the same `channels`.
        """
        weights = {
            key.removeprefix("trunk."): value
            for key, value in pretraining_state.items()
            if key.startswith("trunk.")
        }
        try:
            self.trunk.load_state_dict(weights)
        except RuntimeError as error:
            raise InputError(
                "these weights do not fit the trunk. Pass the state_dict() of a Pretraining with the same "
                "channels as this energy."
            ) from error
        self.pretrained.fill_(True)

    def prepare(self, first_task: Tensor, seed: int) -> None:
        """Check that the trunk's weights have been loaded."""
        if not self.pretrained:
            raise InputError(f"{type(self).__name__} needs a pretrained trunk: call load_trunk first")
