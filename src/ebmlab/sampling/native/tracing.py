"""This module reads an energy as a stack of layers, by watching the operations of one forward pass.

The tracer looks at operations and not at the tree of modules, so it cannot misread a custom `forward`.
Any operation outside the short lists below makes the energy unsupported, and is not run. The pass is on a
meta tensor with the batch's shape, which costs no arithmetic and has no values that code could branch on.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ebmlab.accel.graphs import compilation_disabled, has_hooks
from ebmlab.energies import Energy, energy_values
from ebmlab.sampling.native.library import IDENTITY, RELU, SILU
from ebmlab.sampling.native.wiring import Geometry, Pair

_ACTIVATIONS = {"relu": RELU, "relu_": RELU, "silu": SILU}
_RESHAPES = {"flatten", "view", "reshape", "squeeze", "unsqueeze", "unflatten", "contiguous"}
_QUERIES = {"size", "dim", "__len__", "shape", "ndim", "dtype"}
# These may compute a weight from parameters, as spectral norm and weight norm do. None is random or in place.
_WEIGHT_OPERATIONS = _RESHAPES | {
    "clone",
    "permute",
    "t",
    "T",
    "mv",
    "dot",
    "vdot",
    "mul",
    "div",
    "_weight_norm",
}


class UnsupportedEnergyError(Exception):
    """The kernel cannot compute this energy. The message says why."""


@dataclass
class TracedLayer:
    """Describes a convolution or a linear layer that was traced, and the activation that follows it."""

    geometry: Geometry
    in_channels: int
    weight: Tensor
    bias: Tensor | None
    activation: int = IDENTITY


@dataclass
class Network:
    """Holds an energy as the kernel computes it: `sign` times the output of a stack of layers."""

    layers: list[TracedLayer]
    sign: float = 1.0


def trace(energy: Energy, x: Tensor) -> Network:
    """Describe `energy` on inputs shaped like `x`, or raise `UnsupportedEnergyError`."""
    if not _is_plain_tensor(x):
        raise UnsupportedEnergyError(f"the chains are {x.dtype} on {x.device}, not float32 on the CPU")
    if has_hooks(energy):
        raise UnsupportedEnergyError("it has hooks")
    with compilation_disabled(), torch.inference_mode(False), torch.enable_grad():
        tracer = _Tracer(_placeholder(x.shape))
        try:
            with tracer:
                result = energy_values(energy, tracer.value)
        except Exception as error:  # if the energy itself is at fault, the PyTorch backend raises this again
            raise UnsupportedEnergyError(tracer.refusal or f"it raises {error!r}") from None
    if tracer.refusal:
        raise UnsupportedEnergyError(tracer.refusal)
    if not (tracer.is_current(result) and tracer.network.layers):
        raise UnsupportedEnergyError("it is not one stack of layers that ends in a number for each row")
    return tracer.network


class _Tracer(TorchFunctionMode):
    """Intercepts every PyTorch call, and builds a `Network` from those that act on the input.

    Attributes:
        network: The layers that have been seen so far.
        value: The placeholder for the latest result. In a plain stack, each operation consumes this.
        refusal: Why the energy is unsupported. It is stored in case the energy catches the exception.
        last_output_shape: The `(channels, height, width)` of the last layer's output, or `()` at first.
        pending_sigmoid: The placeholder for sigmoid(value), if that was the last operation. The kernel
            supports it only as the first half of a Swish that is written as x * sigmoid(x).
    """

    def __init__(self, placeholder: Tensor) -> None:
        super().__init__()
        self.network = Network([])
        self.value = placeholder
        self.refusal = ""
        self.last_output_shape: tuple[int, ...] = ()
        self.pending_sigmoid: Tensor | None = None

    def is_current(self, x: Any) -> bool:
        """Tell whether `x` is the latest result, and has not been modified."""
        # The tracer changes nothing in place, so a later version is the work of code that it cannot see.
        return x is self.value and x._version == 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Reading a property, such as x.shape, arrives as a call of its descriptor's __get__.
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name == "device":
            return torch.device("cpu")  # where the real chains are, in case the energy branches on it
        depends_on_input = any(isinstance(arg, Tensor) and arg.is_meta for arg in (*args, *kwargs.values()))
        has_out_argument = "out" in kwargs
        computes_a_weight = name in _WEIGHT_OPERATIONS and not depends_on_input and not has_out_argument
        if name in _QUERIES or computes_a_weight:
            return func(*args, **kwargs)

        result = None
        # Gradients are off inside a custom autograd function, whose backward pass the tracer cannot see.
        if args and torch.is_grad_enabled() and not has_out_argument:
            result = self._record(name, func, args, kwargs)
        if result is None or result.dtype != torch.float32 or result.shape[:1] != self.value.shape[:1]:
            self.refusal = self.refusal or f"it uses {name} in a way that the kernel does not support"
            raise UnsupportedEnergyError(self.refusal)
        if result is not self.pending_sigmoid:
            self.value = result
        return result

    def _record(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Add an operation to the network. Return a placeholder for its result, or None if unsupported."""
        x = self.value
        if name == "mul" and self._completes_swish(args):
            name = "silu"
            args = (x,)
        self.pending_sigmoid = None
        if not self.is_current(args[0]):
            return None
        only_changes_layout = name == "to" and len(args) == 1 and kwargs.keys() == {"memory_format"}
        if name in _RESHAPES or only_changes_layout:
            return func(*args, **kwargs)
        if name.startswith("dropout") and kwargs.get("training") is False:
            return x
        if name == "sigmoid":
            self.pending_sigmoid = _placeholder(x.shape)
            return self.pending_sigmoid
        if name in ("neg", "__neg__"):
            self.network.sign *= -1
            return _placeholder(x.shape)
        if self.network.sign < 0:  # the kernel can negate only the final output
            return None
        layers = self.network.layers
        if name in _ACTIVATIONS and layers and layers[-1].activation == IDENTITY:
            layers[-1].activation = _ACTIVATIONS[name]
            in_place = name == "relu_" or kwargs.get("inplace")
            return x if in_place else _placeholder(x.shape)
        if name in ("conv2d", "linear"):
            return self._record_layer(name, func, args, kwargs)
        return None

    def _completes_swish(self, factors: Any) -> bool:
        """Tell whether the factors of a product are the latest result and its unmodified sigmoid."""
        sigmoid = self.pending_sigmoid
        if sigmoid is None:
            return False
        return {id(factor) for factor in factors} == {id(sigmoid), id(self.value)} and sigmoid._version == 0

    def _record_layer(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        x = self.value
        # On an empty batch, PyTorch checks the arguments and gives the output's shape, and also its dtype,
        # which autocast may change.
        empty_batch = torch.empty(0, *x.shape[1:], dtype=x.dtype, device="cpu")
        output = func(empty_batch, *args[1:], **kwargs)
        if name == "conv2d":
            layer = self._describe_convolution(output.shape[2:], *args, **kwargs)
        else:
            layer = self._describe_linear(*args, **kwargs)
        if layer is None or not _has_plain_weights(layer):
            return None
        self.network.layers.append(layer)
        self.last_output_shape = (len(layer.weight), *layer.geometry.output)
        return _placeholder((len(x), *output.shape[1:]), output.dtype)

    def _describe_convolution(
        self,
        output_size: torch.Size,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> TracedLayer | None:
        """Describe a call of `conv2d`, whose arguments follow `output_size`. Return None if unsupported."""
        if x.ndim != 4 or groups != 1 or isinstance(padding, str):
            return None
        # The kernel cannot reshape feature maps between two convolutions.
        if self.last_output_shape and self.last_output_shape != x.shape[1:]:
            return None
        geometry = Geometry(
            input=_pair(x.shape[2:]),
            kernel=_pair(weight.shape[2:]),
            output=_pair(output_size),
            stride=_pair(stride),
            padding=_pair(padding),
            dilation=_pair(dilation),
        )
        return TracedLayer(geometry, x.shape[1], weight, bias)

    def _describe_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> TracedLayer | None:
        """Describe a call of `linear` as a convolution over its whole input. Return None if unsupported."""
        if x.ndim != 2 or weight.ndim != 2:
            return None
        channels, height, width = self.last_output_shape or (x.shape[1], 1, 1)
        return TracedLayer(Geometry(input=(height, width), kernel=(height, width)), channels, weight, bias)


def _placeholder(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _is_plain_tensor(x: Tensor) -> bool:
    """Tell whether the kernel can read the tensor's memory. A subclass could redefine any operation."""
    return (
        type(x) in (Tensor, nn.Parameter)
        and x.is_cpu
        and x.dtype == torch.float32
        and x.layout == torch.strided
    )


def _has_plain_weights(layer: TracedLayer) -> bool:
    """Tell whether the weight and the bias are plain tensors of exactly the sizes that the kernel reads."""
    weight = layer.weight
    bias = layer.bias
    if bias is not None and not (_is_plain_tensor(bias) and bias.shape == weight.shape[:1]):
        return False
    height, width = layer.geometry.kernel
    expected_size = len(weight) * layer.in_channels * height * width
    return _is_plain_tensor(weight) and expected_size > 0 and weight.numel() == expected_size


def _pair(size: Any) -> Pair:
    """Convert a size that PyTorch accepts as one number, or as a sequence of one or two, to a pair."""
    return (size, size) if isinstance(size, int) else (size[0], size[-1])
