"""This module defines the U-Net energy, whose gradient can learn to denoise images."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad, pixel_shuffle, silu

from ebmlab.errors import InputError, require_positive

__all__ = ["UNetEnergy"]

BOTTLENECK_SIDE = 4  # the image is halved until no side is longer than this


class UNetEnergy(nn.Module):
    """Measures how far an example is from a U-Net's reconstruction of it.

        E(x) = (‖x (1 + g) - f‖² / 2 + head(features)) / blur²

    The U-Net computes the image f, the per-pixel gain g and the features from x alone, and is not told the
    noise level. Before training, f, g and the head are zero, so exp(-E) is a Gaussian with standard
    deviation `blur`. Train it with `MultiscaleMatching`, and sample from it with `AnnealedLangevin`.

    A strided convolution halves the image, and each stage halves it again, until no side is longer than 4
    pixels. The number of channels doubles at each stage, up to 4 × `width`. Two linear layers at the
    bottleneck give the 8 × `width` features that a diversity regulariser sees.

    With `classes`, it is the conditional energy E(x | c), and is called as `energy(x, labels)`. An embedding
    of the label is added to the output of the first linear layer. `logits` reads that same output before the
    label is added, so the way down also serves as a classifier.

    Args:
        input_shape: The shape of one example: `(channels, height, width)` of any size, or `(size,)`.
        width: The number of channels after the first convolution.
        blocks: The number of residual convolutions in each stage, on the way down and again on the way up.
        blur: The standard deviation of the noise in the data that exp(-E) models. Use the loss's `blur`.
        classes: The number of classes, or None for an energy that takes no labels.

    Example:
        >>> energy = UNetEnergy(input_shape=(1, 8, 8), width=4)
        >>> energy(torch.ones(2, 1, 8, 8)).tolist()  # ‖x‖² / 2, as it is untrained
        [32.0, 32.0]
    """

    kind = "energy"

    def __init__(
        self,
        input_shape: Sequence[int] = (1, 28, 28),
        width: int = 16,
        blocks: int = 1,
        blur: float = 1.0,
        classes: int | None = None,
    ) -> None:
        super().__init__()
        require_positive(width=width, blocks=blocks, blur=blur)
        if len(input_shape) not in (1, 3) or min(input_shape) < 1:
            raise InputError(f"input_shape must be (channels, height, width) or (size,), not {input_shape}")
        if classes is not None and classes < 2:
            raise InputError(f"a conditional energy needs at least two classes, not {classes}")
        # A vector is treated as an image of one pixel with many channels.
        self.shape = tuple(input_shape) if len(input_shape) == 3 else (input_shape[0], 1, 1)
        self.blur = blur
        self.classes = classes
        features = 8 * width

        self.stem = nn.Conv2d(self.shape[0], width, 4, stride=2, padding=1)
        channels = width
        size = _halved(self.shape[1:])
        self.stages = nn.ModuleList()
        while max(size) > BOTTLENECK_SIDE:
            deeper_channels = min(2 * channels, 4 * width)
            self.stages.append(_Stage(channels, deeper_channels, blocks, features))
            channels = deeper_channels
            size = _halved(size)

        bottleneck = channels * math.prod(size)
        # The extra input is the logarithm of the example's mean square.
        self.encode = nn.Sequential(
            nn.Linear(bottleneck + 1, features), nn.SiLU(), nn.Linear(features, features), nn.SiLU()
        )
        self.decode = nn.Linear(features, bottleneck)
        # For each input channel, this gives f and g on a patch of 2 × 2 pixels.
        self.paint = _zero_initialised(nn.Conv2d(width, 8 * self.shape[0], 3, padding=1))
        if classes:
            self.embed = nn.Embedding(classes, features)
            self.classify = nn.Linear(features, classes)
        # The head comes last, because a regulariser sees the input of the last linear layer.
        self.head = _zero_initialised(nn.Linear(features, 1, bias=False))

    def forward(self, x: Tensor, labels: Tensor | None = None, guidance: float = 0.0) -> Tensor:
        """Compute the energy of each example.

        Args:
            x: The examples, with shape `(B, *input_shape)`.
            labels: If the energy has `classes`, each example's class number, with shape `(B,)`. By default
                it is the class that `logits` predicts, so the result says how unusual the example is.
            guidance: With `classes`, this many times the classifier's -log p(c | x) is added to the energy.
                Chains then keep to their class more firmly.

        Returns:
            The energies, with shape `(B,)`.
        """
        if (labels is not None or guidance) and not self.classes:
            raise InputError("this energy takes no labels. Build it with classes.")
        x = x.reshape(len(x), *self.shape)
        skip_connections, maps, hidden = self._descend(x)
        log_loss = None
        if self.classes:
            if labels is None:
                labels = self.classify(silu(hidden)).argmax(1)
            if guidance:
                log_loss = cross_entropy(self.classify(silu(hidden)), labels, reduction="none")
            hidden = hidden + self.embed(labels)
        _, activation, linear, last_activation = self.encode
        features = last_activation(linear(activation(hidden)))
        maps = maps + self.decode(features).view(maps.shape)
        for stage in reversed(self.stages):
            maps = stage(maps, skip_connections.pop(), features)

        image, gain = _upsample(self.paint(silu(maps)), like=x).to(x.dtype).chunk(2, 1)
        squared_distance = (x * (1 + gain) - image).square().sum((1, 2, 3))
        energies = (squared_distance / 2 + self.head(features).squeeze(1)) / self.blur**2
        return energies if log_loss is None else energies + guidance * log_loss

    def logits(self, x: Tensor) -> Tensor:
        """Classify each example. This needs an energy with `classes`.

        Args:
            x: The examples, with shape `(B, *input_shape)`.

        Returns:
            The unnormalised log-probabilities of the classes, with shape `(B, classes)`.
        """
        if not self.classes:
            raise InputError("this energy cannot classify. Build it with classes.")
        _, _, hidden = self._descend(x.reshape(len(x), *self.shape))
        return self.classify(silu(hidden))

    def _descend(self, x: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
        """Return the skip connections, the bottleneck's maps, and the output of the first linear layer."""
        _, height, width = self.shape
        # The network is not told how noisy x is. It gets x normalised, and the scale as a separate input.
        mean_square = x.square().mean((1, 2, 3), keepdim=True) + 0.1
        normalised = pad(x * mean_square.rsqrt(), (0, width % 2, 0, height % 2))
        maps = self.stem(normalised.contiguous(memory_format=torch.channels_last))

        skip_connections = []
        for stage in self.stages:
            maps = stage.before(maps)  # type: ignore[operator]
            skip_connections.append(maps)
            maps = stage.down(silu(maps))  # type: ignore[operator]

        hidden = self.encode[0](torch.cat([silu(maps).flatten(1), mean_square.log().flatten(1)], 1))
        return skip_connections, maps, hidden


class _Stage(nn.Module):
    """Holds the U-Net's layers at one resolution.

    The way down is `before` and then `down`. Calling the stage runs the way up, in which the bottleneck's
    features scale and shift each channel.
    """

    def __init__(self, channels: int, deeper_channels: int, blocks: int, features: int) -> None:
        super().__init__()
        self.before = nn.Sequential(*(_Residual(channels) for _ in range(blocks)))
        self.down = nn.Conv2d(channels, deeper_channels, 3, stride=2, padding=1)
        self.up = nn.Conv2d(deeper_channels, 4 * channels, 1)
        self.modulate = _zero_initialised(nn.Linear(features, 2 * channels))
        self.after = nn.Sequential(*(_Residual(channels) for _ in range(blocks)))

    def forward(self, deeper_maps: Tensor, skip_connection: Tensor, features: Tensor) -> Tensor:
        gain, shift = self.modulate(features)[..., None, None].chunk(2, 1)
        maps = _upsample(self.up(silu(deeper_maps)), like=skip_connection) + skip_connection
        return self.after(torch.addcmul(shift, maps, 1 + gain))


class _Residual(nn.Module):
    """Adds the output of one convolution to its input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, maps: Tensor) -> Tensor:
        return maps + self.convolution(silu(maps))


def _halved(size: Sequence[int]) -> list[int]:
    return [math.ceil(side / 2) for side in size]


def _upsample(maps: Tensor, like: Tensor) -> Tensor:
    """Turn every four channels into 2 × 2 pixels, and crop the result to the height and width of `like`."""
    return pixel_shuffle(maps, 2)[..., : like.shape[2], : like.shape[3]]


def _zero_initialised(layer: nn.Module) -> nn.Module:
    for weights in layer.parameters():
        nn.init.zeros_(weights)
    return layer
