"""This module has energy networks for points and images, and functions that act on a network's weights.

An energy is any callable that maps a batch of B examples to a tensor of shape `(B,)` or `(B, 1)`.
The model's density is proportional to exp(-E(x)), so a lower energy means a likelier example.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Literal, Self

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize

from ebmlab.errors import InputError, require_positive
from ebmlab.randomness import stream
from ebmlab.spectral import OperatorNorm, checksum, hold_norm, operator_norms

__all__ = ["MlpEnergy", "MnistEnergy", "ResidualEnergy", "spectrally_normalise"]

Energy = Callable[[Tensor], Tensor]
ACTIVATIONS = {"relu": nn.ReLU, "silu": nn.SiLU}
FINAL_SIDE = 4  # a residual network halves the image until no side is longer than this
SKETCH_SIZE = 256


def energy_values(energy: Energy, x: Tensor) -> Tensor:
    """Call the energy on a batch of B examples, and return its values with shape `(B,)`."""
    return one_per_row(energy(x), len(x))


def one_per_row(values: Tensor, rows: int | None = None, name: str = "energies") -> Tensor:
    """Convert a tensor of shape `(B,)` or `(B, 1)` to shape `(B,)`.

    Any other shape raises `InputError`, because it would be broadcast or summed into a wrong result.

    Args:
        values: The tensor to check.
        rows: The B that is required, or None to accept any.
        name: What the error message calls the values.
    """
    if not isinstance(values, Tensor):
        raise InputError(f"{name} must be a tensor, not a {type(values).__name__}")
    is_column = values.ndim == 1 or (values.ndim == 2 and values.shape[1] == 1)
    if not is_column or (rows is not None and len(values) != rows):
        count = "B" if rows is None else rows
        raise InputError(
            f"{name} must have shape ({count},) or ({count}, 1), which is one number a row, "
            f"but the shape is {tuple(values.shape)}"
        )
    return values if values.ndim == 1 else values.squeeze(1)


class MlpEnergy(nn.Module):
    """Computes an energy from the flattened input, with a multilayer perceptron.

    The defaults give the network that Laakom et al. use on the Swiss roll. The features that a diversity
    regulariser sees are the output of the last hidden layer.

    Args:
        input_shape: The shape of one example, without the batch axis.
        width: The number of units in each hidden layer.
        depth: The number of hidden layers.
        activation: "relu", or "silu" for Swish. Losses that train the energy's gradient need a smooth one.

    Example:
        >>> energy = MlpEnergy(input_shape=(2,), width=16)
        >>> energy(torch.randn(5, 2)).shape
        torch.Size([5])
    """

    kind = "energy"

    def __init__(
        self,
        input_shape: Sequence[int] = (2,),
        width: int = 1000,
        depth: int = 2,
        activation: Literal["relu", "silu"] = "relu",
    ) -> None:
        super().__init__()
        require_positive(width=width, depth=depth)
        if activation not in ACTIVATIONS:
            raise InputError(f"activation must be relu or silu, not {activation!r}")
        self.trunk = nn.Sequential(nn.Flatten())
        inputs = math.prod(input_shape)
        for _ in range(depth):
            self.trunk.extend([nn.Linear(inputs, width), ACTIVATIONS[activation]()])
            inputs = width
        self.head = nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        """Compute the energy of each example.

        Args:
            x: The examples, with shape `(B, *input_shape)`.

        Returns:
            The energies, with shape `(B,)`.
        """
        return self.head(self.trunk(x)).squeeze(-1)


class MnistEnergy(nn.Module):
    """Computes an image's energy with four strided convolutions, two linear layers and Swish activations.

    The defaults give the network that Laakom et al. use on MNIST, which has 76,993 parameters. The features
    that a diversity regulariser sees are the 2 × `width` inputs of the last layer, `head`.

    Args:
        width: The number of channels in the second convolution. The first has half as many, and the last
            two have twice as many.
        input_shape: The `(channels, height, width)` of one image. Any size works.

    Example:
        >>> energy = MnistEnergy()
        >>> energy(torch.zeros(5, 1, 28, 28)).shape
        torch.Size([5])
        >>> sum(weights.numel() for weights in energy.parameters())
        76993
    """

    kind = "energy"

    def __init__(self, width: int = 32, input_shape: Sequence[int] = (1, 28, 28)) -> None:
        super().__init__()
        if width < 2:
            raise InputError(f"width must be at least 2, not {width}")
        _require_image_shape(input_shape)
        # The first layer's padding adds 4 to a side, and each of the four layers halves it, rounding up.
        rows, columns = (math.ceil((side + 4) / 16) for side in input_shape[1:])
        self.trunk = nn.Sequential(
            nn.Conv2d(input_shape[0], width // 2, 5, stride=2, padding=4),
            nn.SiLU(),
            nn.Conv2d(width // 2, width, 3, stride=2, padding=1),
            nn.SiLU(),
            nn.Conv2d(width, 2 * width, 3, stride=2, padding=1),
            nn.SiLU(),
            nn.Conv2d(2 * width, 2 * width, 3, stride=2, padding=1),
            nn.SiLU(),
            nn.Flatten(),
            nn.Linear(rows * columns * 2 * width, 2 * width),
            nn.SiLU(),
        )
        self.head = nn.Linear(2 * width, 1)

    def forward(self, x: Tensor) -> Tensor:
        """Compute the energy of each image.

        Args:
            x: The images, with shape `(B, *input_shape)`.

        Returns:
            The energies, with shape `(B,)`.
        """
        # PyTorch's convolutions train about a third faster in this layout.
        return self.head(self.trunk(x.to(memory_format=torch.channels_last))).squeeze(-1)


class ResidualEnergy(nn.Module):
    """Computes an image's energy with a residual network, which has Swish and no normalisation layers.

    It has at least three stages, which halve the image until no side is longer than 4 pixels. The first stage
    has `width` channels, the second twice as many, and all later ones four times as many. The last feature
    maps are pooled into 4 × `width` features, which are the input of the last layer, `head`.

    Args:
        input_shape: The `(channels, height, width)` of one image. Any size works.
        width: The number of channels in the first stage.
        blocks: The number of residual blocks in each stage.
        spectral_norm: The norm at which each layer is held, as an operator on images of this size. True
            means 1, and False leaves the layers free. After the weights change, the estimate of the norm is
            updated by the next call in training mode, or by `eval()`.

    Example:
        >>> energy = ResidualEnergy(input_shape=(3, 17, 40), width=4, spectral_norm=True)
        >>> energy(torch.zeros(2, 3, 17, 40)).shape
        torch.Size([2])
    """

    kind = "energy"

    def __init__(
        self,
        input_shape: Sequence[int] = (1, 28, 28),
        width: int = 64,
        blocks: int = 1,
        spectral_norm: bool | float = False,
    ) -> None:
        super().__init__()
        require_positive(width=width, blocks=blocks)
        if spectral_norm:
            require_positive(spectral_norm=spectral_norm)
        _require_image_shape(input_shape)
        norm = float(spectral_norm)
        self.trunk = nn.Sequential(_convolution(input_shape, width, kernel=3, stride=1, norm=norm))
        shape = (width, *input_shape[1:])
        halvings = math.ceil(math.log2(max(input_shape[1:]) / FINAL_SIDE))
        for stage in range(max(3, halvings)):
            channels = width * min(2**stage, 4)
            for index in range(blocks):
                halves = index == 0 and max(shape[1:]) > FINAL_SIDE
                block = _Block(shape, channels, stride=2 if halves else 1, norm=norm)
                self.trunk.append(block)
                shape = block.output_shape
        self.trunk.append(nn.SiLU())
        self.head = hold_norm(nn.Linear(shape[0], 1), shape[:1], norm)

    def forward(self, x: Tensor) -> Tensor:
        """Compute the energy of each image.

        Args:
            x: The images, with shape `(B, *input_shape)`.

        Returns:
            The energies, with shape `(B,)`.
        """
        maps = self.trunk(x.to(memory_format=torch.channels_last))
        # Dividing by the root of the area gives pooling a norm of 1. With a plain mean, each pixel's effect
        # on the energy would fade as the maps grow.
        features = maps.sum((2, 3)) / math.sqrt(maps.shape[2] * maps.shape[3])
        return self.head(features).squeeze(-1)

    def train(self, mode: bool = True) -> Self:
        """Set the mode, and bring the spectral norms up to date when switching to evaluation.

        Calls in evaluation mode must change no buffer, so that a CUDA graph can replay them.

        Args:
            mode: True for training mode, and False for evaluation mode.

        Returns:
            This module.
        """
        if not mode:
            for norm, weight in operator_norms(self):
                norm.follow(weight)
        return super().train(mode)


class _Block(nn.Module):
    """Applies a pre-activation residual block to maps of `shape`, which is `(channels, height, width)`."""

    def __init__(self, shape: Sequence[int], channels: int, stride: int, norm: float) -> None:
        super().__init__()
        size = [math.ceil(side / stride) for side in shape[1:]]
        self.output_shape = (channels, *size)
        first = _convolution(shape, channels, kernel=3, stride=stride, norm=norm)
        second = _convolution(self.output_shape, channels, kernel=3, stride=1, norm=norm)
        self.branch = nn.Sequential(nn.SiLU(), first, nn.SiLU(), second)
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.append(nn.AvgPool2d(stride, ceil_mode=True))  # an odd side keeps its last pixel
        if channels != shape[0]:
            self.shortcut.append(_convolution((shape[0], *size), channels, kernel=1, stride=1, norm=norm))

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.branch(x)


def _convolution(shape: Sequence[int], channels: int, kernel: int, stride: int, norm: float) -> nn.Module:
    """Build a padded convolution for inputs of `shape`. Its operator norm is `norm`, unless that is 0."""
    return hold_norm(nn.Conv2d(shape[0], channels, kernel, stride, padding=kernel // 2), shape, norm)


def _require_image_shape(input_shape: Sequence[int]) -> None:
    if len(input_shape) != 3 or min(input_shape) < 1:
        raise InputError(f"input_shape must be (channels, height, width), not {tuple(input_shape)}")


class _Times(nn.Module):
    """This parametrisation multiplies a weight by a constant."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, weight: Tensor) -> Tensor:
        return self.factor * weight


def spectrally_normalise(energy: nn.Module, norm: float = 1.0) -> nn.Module:
    """Apply spectral normalisation (Miyato et al.) to every linear and convolutional layer, in place.

    Each weight W becomes norm × W / σ(W), where σ is the largest singular value of W flattened into a
    matrix. Every call in training mode improves the estimate of σ by one step of power iteration.
    A 3 × 3 convolution can stretch an image by up to 3 σ. To bound the convolution itself, use
    `ResidualEnergy(spectral_norm=True)` instead.

    Args:
        energy: The module to change.
        norm: The largest singular value that each weight should have.

    Returns:
        The same module.

    Example:
        >>> energy = spectrally_normalise(MlpEnergy(width=8), norm=2.0)
        >>> round(torch.linalg.matrix_norm(energy.head.weight, ord=2).item(), 3)
        2.0
    """
    require_positive(norm=norm)
    layer_types = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    layers = [layer for layer in energy.modules() if isinstance(layer, layer_types)]
    if not layers:
        raise InputError(f"{type(energy).__name__} has no linear or convolutional layer to normalise")
    if any(operator_norms(energy)):
        raise InputError(
            f"{type(energy).__name__} already has its own spectral_norm turned on, and cannot be normalised "
            "a second time: choose one of the two"
        )
    for layer in layers:
        parametrizations.spectral_norm(layer)
        if norm != 1:
            parametrize.register_parametrization(layer, "weight", _Times(norm))
    return energy


@torch.no_grad()
def average_into(average: nn.Module, module: nn.Module, decay: float) -> None:
    """Update an exponential moving average of the module's weights, in place.

    Each parameter of `average` becomes decay × average + (1 - decay) × module, so a decay of 0 is a plain
    copy. Buffers are copied.
    """
    for averaged, latest in zip(average.parameters(), module.parameters(), strict=True):
        averaged.lerp_(latest, 1 - decay)
    for target, source in zip(average.modules(), module.modules(), strict=True):
        if isinstance(target, OperatorNorm):
            continue
        for kept, latest_buffer in zip(
            target.buffers(recurse=False), source.buffers(recurse=False), strict=True
        ):
            kept.copy_(latest_buffer)
    # The averaged weights have their own singular vectors, so these are updated and not copied.
    for norm, weight in operator_norms(average):
        norm.follow(weight)


@torch.no_grad()
def nudge_weights(module: nn.Module, generator: torch.Generator | None = None) -> None:
    """Move each weight at random to the next float up or down, which is the smallest possible change."""
    for weights in module.parameters():
        towards = torch.where(torch.rand(weights.shape, generator=generator) < 0.5, -math.inf, math.inf)
        weights.copy_(weights.nextafter(towards.to(weights)))
    # Mark the spectral norms as up to date: more power iterations would change far more than the nudge did.
    for norm, weight in operator_norms(module):
        norm.followed.copy_(checksum(weight))


@torch.no_grad()
def flat_weights(module: nn.Module) -> Tensor:
    """Copy all of the module's parameters into one vector."""
    return torch.cat([weights.flatten() for weights in module.parameters()])


def sketch_weights(weights: Tensor) -> Tensor:
    """Project a vector of weights onto 256 numbers, in a way that keeps distances to about 5%.

    The projection is a count sketch, and is the same for all vectors of one length. The result is in
    float64, so that a difference in the last bit of a float32 weight survives the sums.
    """
    # Each weight goes to a random bucket. Neighbouring buckets are the two signs of one entry of the sketch.
    sums = torch.bincount(_sketch_buckets(len(weights)), weights.cpu().double(), minlength=2 * SKETCH_SIZE)
    return sums[::2] - sums[1::2]


@lru_cache(maxsize=1)
def _sketch_buckets(count: int) -> Tensor:
    return torch.randint(2 * SKETCH_SIZE, (count,), generator=stream(0, "sketch"), dtype=torch.int16)
