"""Reading an energy as a stack of layers by watching one forward pass, and wiring them for the kernel.

Watching the operations, not the module tree, means that a changed `forward` cannot be misread:
any operation outside the short lists below makes the energy unsupported, and is not run.
The pass is on a meta tensor of the batch's shape, which costs no arithmetic and has no values to branch on.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ebmlab.accel.graphs import as_written, has_hooks
from ebmlab.energies import Energy, energy_values
from ebmlab.sampling.native import library

Pair = tuple[int, int]
IDENTITY, RELU, SILU = range(3)
_ACTIVATIONS = {"relu": RELU, "relu_": RELU, "silu": SILU}
_RESHAPES = {"flatten", "view", "reshape", "squeeze", "unsqueeze", "unflatten", "contiguous"}
_QUERIES = {"size", "dim", "__len__", "shape", "ndim", "dtype"}
# What may compute a weight, as spectral and weight norm do. None is random or in place.
_PURE = _RESHAPES | {"clone", "permute", "t", "T", "mv", "dot", "vdot", "mul", "div", "_weight_norm"}


@dataclass(frozen=True)
class Geometry:
    """A convolution's shape. A linear layer is one whose kernel covers its whole input."""

    input: Pair
    kernel: Pair
    output: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)


@lru_cache(maxsize=256)
def wire(geometry: Geometry) -> tuple[library.Wiring, library.Wiring]:
    """The forward and the backward tables. Taps that fall on padding are left out."""
    g = geometry
    out_y, out_x, tap_y, tap_x = np.indices((*g.output, *g.kernel)).reshape(4, -1)
    in_y = out_y * g.stride[0] - g.padding[0] + tap_y * g.dilation[0]
    in_x = out_x * g.stride[1] - g.padding[1] + tap_x * g.dilation[1]
    inside = (in_y >= 0) & (in_y < g.input[0]) & (in_x >= 0) & (in_x < g.input[1])
    inputs = (in_y * g.input[1] + in_x)[inside]
    outputs = (out_y * g.output[1] + out_x)[inside]
    taps = (tap_y * g.kernel[1] + tap_x)[inside]

    # Going back, neighbouring outputs reach an input through taps a stride apart, in falling order.
    row, column = np.indices(g.kernel).reshape(2, -1)
    backward_order = np.lexsort((-column, column % g.stride[1], row))
    return (
        _tables(g.output[0] * g.output[1], outputs, inputs, taps, np.arange(len(row))),
        _tables(g.input[0] * g.input[1], inputs, outputs, taps, backward_order),
    )


def _tables(
    positions: int, targets: NDArray, sources: NDArray, taps: NDArray, tap_of_slot: NDArray
) -> library.Wiring:
    order = np.lexsort((sources, targets))
    targets, sources, slots = targets[order], sources[order], np.argsort(tap_of_slot)[taps[order]]
    continues = np.zeros(len(order), bool)
    continues[1:] = (np.diff(targets) == 0) & (np.diff(sources) == 1) & (np.diff(slots) == 1)
    starts = np.flatnonzero(~continues)
    runs = np.column_stack([sources[starts], slots[starts], np.diff(starts, append=len(order))])
    first_run = np.searchsorted(targets[starts], np.arange(positions + 1))

    arrays = [np.ascontiguousarray(table, np.int32) for table in (first_run, runs, tap_of_slot)]
    wiring = library.Wiring(positions, *(array.ctypes.data for array in arrays))
    wiring.arrays = arrays  # the structure holds only their addresses
    return wiring


class UnsupportedEnergyError(Exception):
    """The kernel cannot compute this energy."""


@dataclass
class Layer:
    geometry: Geometry
    in_channels: int
    weight: Tensor
    bias: Tensor | None
    activation: int = IDENTITY


@dataclass
class Network:
    layers: list[Layer]
    sign: float = 1.0


def trace(energy: Energy, x: Tensor) -> Network:
    """Describe `energy` on inputs shaped like `x`, or raise `UnsupportedEnergyError`."""
    if not _is_plain(x):
        raise UnsupportedEnergyError(f"the chains are {x.dtype} on {x.device}, not float32 on the CPU")
    if has_hooks(energy):
        raise UnsupportedEnergyError("it has hooks")
    with as_written(), torch.inference_mode(False), torch.enable_grad():
        tracer = _Tracer(_blank(x.shape))
        try:
            with tracer:
                result = energy_values(energy, tracer.value)
        except Exception as error:  # if the energy is at fault, the PyTorch path raises it again
            raise UnsupportedEnergyError(tracer.objection or f"it raises {error!r}") from None
    if tracer.objection:
        raise UnsupportedEnergyError(tracer.objection)
    if not (tracer.is_current(result) and tracer.network.layers):
        raise UnsupportedEnergyError("it is not one stack of layers that ends in a number for each row")
    return tracer.network


class _Tracer(TorchFunctionMode):
    def __init__(self, probe: Tensor) -> None:
        super().__init__()
        self.network = Network([])
        self.objection = ""  # kept, in case the energy catches the exception
        self.value = probe
        self.written: tuple[int, ...] = ()  # (channels, height, width) of the last layer's output
        self.gate: Tensor | None = None  # sigmoid(value), if Swish is spelt as a product

    def is_current(self, x: Any) -> bool:
        # We change nothing in place, so a later version is the work of code that we cannot watch.
        return x is self.value and x._version == 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__, kwargs or {}
        if name == "device":
            return torch.device("cpu")
        from_input = any(isinstance(a, Tensor) and a.is_meta for a in (*args, *kwargs.values()))
        if name in _QUERIES or (name in _PURE and not from_input and "out" not in kwargs):
            return func(*args, **kwargs)
        # Gradients are off inside a custom autograd function, whose backward we cannot see.
        watchable = args and torch.is_grad_enabled() and "out" not in kwargs
        result = self._record(name, func, args, kwargs) if watchable else None
        if result is None or result.dtype != torch.float32 or result.shape[:1] != self.value.shape[:1]:
            self.objection = self.objection or f"it uses {name} in a way that the kernel does not cover"
            raise UnsupportedEnergyError(self.objection)
        if result is not self.gate:
            self.value = result
        return result

    def _record(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """A stand-in for the operation's result, or None if the kernel cannot do it."""
        x, layers, gate, self.gate = self.value, self.network.layers, self.gate, None
        if name == "mul" and gate is not None and {*map(id, args)} == {id(gate), id(x)} and not gate._version:
            name, args = "silu", (x,)
        if not self.is_current(args[0]):
            return None
        if name in _RESHAPES or (name == "to" and len(args) == 1 and kwargs.keys() == {"memory_format"}):
            return func(*args, **kwargs)
        if name.startswith("dropout") and kwargs.get("training") is False:
            return x
        if name == "sigmoid":
            self.gate = _blank(x.shape)
            return self.gate
        if name in ("neg", "__neg__"):
            self.network.sign *= -1
            return _blank(x.shape)
        if self.network.sign < 0:
            return None
        if name in _ACTIVATIONS and layers and layers[-1].activation == IDENTITY:
            layers[-1].activation = _ACTIVATIONS[name]
            return x if name == "relu_" or kwargs.get("inplace") else _blank(x.shape)
        if name not in ("conv2d", "linear"):
            return None
        # On no rows, PyTorch checks the arguments and gives the shape and the dtype, which autocast changes.
        empty = func(torch.empty(0, *x.shape[1:], dtype=x.dtype, device="cpu"), *args[1:], **kwargs)
        describe = self._convolution if name == "conv2d" else self._linear
        layer = describe(empty.shape[1:], *args, **kwargs)
        if layer is None or not _has_plain_weights(layer):
            return None
        layers.append(layer)
        self.written = (len(layer.weight), *layer.geometry.output)
        return _blank((len(x), *empty.shape[1:]), empty.dtype)

    def _convolution(
        self,
        output: torch.Size,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Layer | None:
        if x.ndim != 4 or groups != 1 or isinstance(padding, str) or self.written not in ((), x.shape[1:]):
            return None
        sizes = (x.shape[2:], weight.shape[2:], output[1:], stride, padding, dilation)
        return Layer(Geometry(*map(_pair, sizes)), x.shape[1], weight, bias)

    def _linear(self, _: torch.Size, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Layer | None:
        if x.ndim != 2 or weight.ndim != 2:
            return None
        channels, *extent = self.written or (x.shape[1], 1, 1)
        return Layer(Geometry(_pair(extent), _pair(extent)), channels, weight, bias)


def _blank(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _is_plain(x: Tensor) -> bool:
    """Whether the kernel can read its memory. A subclass may redefine any operation."""
    return (
        type(x) in (Tensor, nn.Parameter)
        and x.is_cpu
        and x.dtype == torch.float32
        and x.layout == torch.strided
    )


def _has_plain_weights(layer: Layer) -> bool:
    weight, bias, (height, width) = layer.weight, layer.bias, layer.geometry.kernel
    plain_bias = bias is None or (_is_plain(bias) and bias.shape == weight.shape[:1])
    return (
        plain_bias
        and _is_plain(weight)
        and 0 < weight.numel() == len(weight) * layer.in_channels * height * width
    )


def _pair(size: Any) -> Pair:
    return (size, size) if isinstance(size, int) else (size[0], size[-1])
