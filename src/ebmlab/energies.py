"""Energies that are minimised: `energy(x) -> (B,)` or `(B, 1)`, and lower is likelier."""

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
SKETCH_SIZE = 256


def energy_values(energy: Energy, x: Tensor) -> Tensor:
    """`energy(x)` as `(B,)`, for a batch of B rows."""
    return one_per_row(energy(x), len(x))


def one_per_row(values: Tensor, rows: int | None = None, name: str = "energies") -> Tensor:
    """`(B,)` from `(B,)` or `(B, 1)`. Any other shape would broadcast or be summed, and so is refused."""
    if not isinstance(values, Tensor):
        raise InputError(f"{name} must be a tensor, not a {type(values).__name__}")
    if not values.ndim or values.shape[1:] not in ((), (1,)) or rows not in (None, len(values)):
        count = "B" if rows is None else rows
        raise InputError(
            f"{name} must be one number a row, of shape ({count},) or ({count}, 1), not {tuple(values.shape)}"
        )
    return values if values.ndim == 1 else values.squeeze(1)


class MlpEnergy(nn.Module):
    """`depth` hidden layers on the flattened input. The defaults are the paper's Swiss-roll network."""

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
        for inputs in (math.prod(input_shape), *[width] * (depth - 1)):
            self.trunk.extend([nn.Linear(inputs, width), ACTIVATIONS[activation]()])
        self.head = nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.trunk(x)).squeeze(-1)


class MnistEnergy(nn.Module):
    """Four strided convolutions and two linear layers, with Swish: `(B, *input_shape) -> (B,)`.

    The paper's network has `width=32`: 76,993 parameters and 64 features, the input of `head`.
    """

    kind = "energy"

    def __init__(self, width: int = 32, input_shape: Sequence[int] = (1, 28, 28)) -> None:
        super().__init__()
        if width < 2:
            raise InputError(f"width must be at least 2, not {width}")
        _require_images(input_shape)
        # The first layer's padding adds 4 to a side, and each layer halves it, rounding up.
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
        # PyTorch's convolutions train about a third faster in this layout.
        return self.head(self.trunk(x.to(memory_format=torch.channels_last))).squeeze(-1)


class ResidualEnergy(nn.Module):
    """A residual network with Swish and no normalising layers: `(B, *input_shape) -> (B,)`.

    Three or more stages of `blocks` blocks halve the image until no side is over 4, and have `width`,
    then 2 and 4 times as many channels. The last are pooled into the features, the input of `head`.

    `spectral_norm` holds each layer's norm, as an operator on images of this size, at that number or at 1.
    Its estimate follows changed weights at `eval()`, or at the next call in training mode.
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
        _require_images(input_shape)
        norm, shape = float(spectral_norm), (width, *input_shape[1:])
        self.trunk = nn.Sequential(_convolution(input_shape, width, 3, 1, norm))
        for stage in range(max(3, math.ceil(math.log2(max(shape[1:]) / 4)))):
            for block in range(blocks):
                channels, stride = width * min(2**stage, 4), 2 if block == 0 and max(shape[1:]) > 4 else 1
                self.trunk.append(layer := _Block(shape, channels, stride, norm))
                shape = layer.output_shape
        self.trunk.append(nn.SiLU())
        self.head = hold_norm(nn.Linear(shape[0], 1), shape[:1], norm)

    def forward(self, x: Tensor) -> Tensor:
        maps = self.trunk(x.to(memory_format=torch.channels_last))
        # With the root, pooling has norm 1, so a pixel's pull on the energy does not fade with the size.
        return self.head(maps.sum((2, 3)) / math.sqrt(maps.shape[2] * maps.shape[3])).squeeze(-1)

    def train(self, mode: bool = True) -> Self:
        # Calls in evaluation mode change nothing, so that a CUDA graph can replay them.
        for norm, weight in operator_norms(self) if not mode else ():
            norm.follow(weight)
        return super().train(mode)


class _Block(nn.Module):
    def __init__(self, shape: Sequence[int], channels: int, stride: int, norm: float) -> None:
        super().__init__()
        size = [math.ceil(side / stride) for side in shape[1:]]
        self.output_shape = (channels, *size)
        first = _convolution(shape, channels, 3, stride, norm)
        second = _convolution(self.output_shape, channels, 3, 1, norm)
        self.branch = nn.Sequential(nn.SiLU(), first, nn.SiLU(), second)
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.append(nn.AvgPool2d(stride, ceil_mode=True))  # an odd side keeps its last pixel
        if channels != shape[0]:
            self.shortcut.append(_convolution((shape[0], *size), channels, 1, 1, norm))

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.branch(x)


def _convolution(shape: Sequence[int], channels: int, kernel: int, stride: int, norm: float) -> nn.Module:
    return hold_norm(nn.Conv2d(shape[0], channels, kernel, stride, kernel // 2), shape, norm)


def _require_images(input_shape: Sequence[int]) -> None:
    if len(input_shape) != 3 or min(input_shape) < 1:
        raise InputError(f"input_shape must be (channels, height, width), not {tuple(input_shape)}")


class _Times(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, weight: Tensor) -> Tensor:
        return self.factor * weight


def spectrally_normalise(energy: nn.Module, norm: float = 1.0) -> nn.Module:
    """Hold the largest singular value of each linear and convolutional weight at `norm`, in place."""
    require_positive(norm=norm)
    kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    layers = [layer for layer in energy.modules() if isinstance(layer, kinds)]
    if not layers:
        raise InputError(f"{type(energy).__name__} has no linear or convolutional layer to normalise")
    if any(operator_norms(energy)):
        raise InputError(f"{type(energy).__name__} has its own spectral_norm on: choose one of the two")
    for layer in layers:
        parametrizations.spectral_norm(layer)
        if norm != 1:
            parametrize.register_parametrization(layer, "weight", _Times(norm))
    return energy


@torch.no_grad()
def average_into(average: nn.Module, module: nn.Module, decay: float) -> None:
    """average <- decay * average + (1 - decay) * module. Buffers are copied, and decay 0 is a plain copy."""
    for old, new in zip(average.parameters(), module.parameters(), strict=True):
        old.lerp_(new, 1 - decay)
    for ours, theirs in zip(average.modules(), module.modules(), strict=True):
        if not isinstance(ours, OperatorNorm):
            for kept, latest in zip(ours.buffers(recurse=False), theirs.buffers(recurse=False), strict=True):
                kept.copy_(latest)
    for norm, weight in operator_norms(average):  # the average has singular vectors of its own
        norm.follow(weight)


@torch.no_grad()
def nudge_weights(module: nn.Module, generator: torch.Generator | None = None) -> None:
    """Move each weight to the next float up or down: the smallest change there is."""
    for weights in module.parameters():
        towards = torch.where(torch.rand(weights.shape, generator=generator) < 0.5, -math.inf, math.inf)
        weights.copy_(weights.nextafter(towards.to(weights)))
    for norm, weight in operator_norms(module):  # further iterations would change it by far more
        norm.followed.copy_(checksum(weight))


@torch.no_grad()
def flat_weights(module: nn.Module) -> Tensor:
    return torch.cat([weights.flatten() for weights in module.parameters()])


def sketch_weights(weights: Tensor) -> Tensor:
    """A fixed random projection of flat weights (a count sketch), which keeps distances to about 5%.

    It is in float64, so that a difference of one float32 ulp survives the sums.
    """
    # Odd buckets count negatively.
    sums = torch.bincount(_buckets(len(weights)), weights.cpu().double(), minlength=2 * SKETCH_SIZE)
    return sums[::2] - sums[1::2]


@lru_cache(maxsize=1)
def _buckets(count: int) -> Tensor:
    return torch.randint(2 * SKETCH_SIZE, (count,), generator=stream(0, "sketch"), dtype=torch.int16)
