"""Reading an energy as a stack of layers, by watching one forward pass.

Watching the operations, not the module tree, means that a changed `forward` cannot be misread:
any operation outside the short list below makes the energy unsupported.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ebmlab.sampling.native.wiring import Geometry, Pair

IDENTITY, RELU, SILU = range(3)
_ACTIVATIONS = {"relu": RELU, "relu_": RELU, "silu": SILU}
_RESHAPES = {"flatten", "view", "reshape", "squeeze", "unsqueeze", "unflatten", "contiguous"}
_QUERIES = {"size", "dim", "__len__", "shape", "ndim", "dtype", "device"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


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


def trace(energy: Callable[[Tensor], Tensor], x: Tensor) -> Network:
    """Describe `energy` on inputs shaped like `x`, or raise `UnsupportedEnergyError`."""
    if x.device.type != "cpu" or x.dtype != torch.float32:
        raise UnsupportedEnergyError(f"the chains are {x.dtype} on {x.device}, not float32 on the CPU")
    modules = energy.modules() if isinstance(energy, nn.Module) else ()
    if any(getattr(module, hooks) for module in modules for hooks in _HOOKS):
        raise UnsupportedEnergyError("it has hooks")
    with torch.inference_mode(False), torch.enable_grad():
        probe = x[:2].detach().clone()
        with _Tracer(probe) as tracer:
            result = energy(probe)
    if tracer.objection:
        raise UnsupportedEnergyError(tracer.objection)
    if result is not tracer.value or not tracer.network.layers or result.shape != (len(probe),):
        raise UnsupportedEnergyError("it is not one stack of layers that ends in a number for each row")
    return tracer.network


class _Tracer(TorchFunctionMode):
    def __init__(self, probe: Tensor) -> None:
        super().__init__()
        self.network = Network([])
        self.objection = ""
        self.value = probe
        self.rows = len(probe)
        self.written: tuple[int, ...] = ()  # (channels, height, width) of the last layer's output
        self.gate: Tensor | None = None  # sigmoid(value), if Swish is spelt as a product

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        # Gradients are off inside a custom autograd function, whose backward we cannot see.
        if not (self.objection or name in _QUERIES) and not (
            torch.is_grad_enabled() and self._record(name, result, args, kwargs or {})
        ):
            self.objection = f"it uses {name} in a way that the kernel does not cover"
        return result

    def _record(self, name: str, result: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        if not (isinstance(result, Tensor) and result.dtype == torch.float32 and args):
            return False
        gate, self.gate = self.gate, None
        if name == "mul" and gate is not None and {*map(id, args)} == {id(gate), id(self.value)}:
            name = "silu"
        elif args[0] is not self.value or result.shape[:1] != (self.rows,):
            return False
        if name == "sigmoid":
            self.gate = result
            return True
        self.value = result
        layers = self.network.layers
        if name in _RESHAPES:
            return True
        if name in ("neg", "__neg__"):
            self.network.sign *= -1
            return True
        if self.network.sign < 0:
            return False
        if name in _ACTIVATIONS and layers and layers[-1].activation == IDENTITY:
            layers[-1].activation = _ACTIVATIONS[name]
            return True
        if name == "conv2d":
            return self._convolution(*args, **kwargs)
        return name == "linear" and self._linear(*args, **kwargs)

    def _convolution(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> bool:
        if x.ndim != 4 or groups != 1 or isinstance(padding, str) or self.written not in ((), x.shape[1:]):
            return False
        sizes = (x.shape[2:], weight.shape[2:], self.value.shape[2:], stride, padding, dilation)
        self.written = tuple(self.value.shape[1:])
        return self._append(Layer(Geometry(*map(_pair, sizes)), x.shape[1], weight, bias), x)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
        if x.ndim != 2 or weight.ndim != 2:
            return False
        channels, *extent = self.written or (x.shape[1], 1, 1)
        self.written = (len(weight), 1, 1)
        return self._append(Layer(Geometry(_pair(extent), _pair(extent)), channels, weight, bias), x)

    def _append(self, layer: Layer, x: Tensor) -> bool:
        self.network.layers.append(layer)
        plain_bias = layer.bias is None or layer.bias.shape == layer.weight.shape[:1]
        return plain_bias and layer.weight is not x and layer.weight.numel() > 0


def _pair(size: Any) -> Pair:
    return (size, size) if isinstance(size, int) else (size[0], size[-1])
