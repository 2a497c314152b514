"""A convolution and the max pooling after it, in C, with fewer products in each direction."""

import ctypes
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_input, conv2d_weight

from ebmlab.accel.compiled import load_compiled
from ebmlab.accel.threads import run_on_all_threads

BAND = 32  # as in csrc/winograd.h
COMPILED_CHANNELS = range(BAND, 513, BAND)  # more could overflow a thread's stack
PARTS = 8  # of a batch, for threads to share
WINOGRAD = ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1))  # transforms each side of a kernel


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("images", "channels", "height", "width", "parts")),
        *(
            (name, ctypes.c_void_p)
            for name in ("x", "weight", "pooled", "winners", "bias", "to_x", "to_weight")
        ),
        ("parts_taken", ctypes.c_int64),
    )


def builds() -> tuple[str, ...]:
    """Those that this processor can run, fastest last."""
    library = load_compiled(f"{__package__}._pooling")
    return ("narrow", "wide")[: library.ebmlab_builds()] if library else ()


def _run(direction: str, shape: torch.Size, **arrays: Tensor) -> None:
    job = _Job(*shape, min(shape[0], PARTS), **{name: array.data_ptr() for name, array in arrays.items()})
    function = getattr(load_compiled(f"{__package__}._pooling"), f"ebmlab_{direction}_{builds()[-1]}")
    run_on_all_threads(function, ctypes.byref(job))


def _channels_last(**tensors: Tensor) -> dict[str, Tensor]:
    return {name: tensor.permute(0, 2, 3, 1).contiguous() for name, tensor in tensors.items()}


def pooled_convolution(x: Tensor, layer: nn.Module) -> Tensor:
    """`max_pool2d(layer(x.relu_()), 2)`. No value decides the path, so a resumed run rounds alike."""
    if _fits_the_c_code(x, layer) and builds():
        return _Compiled.apply(x, layer.weight, layer.bias)[0]
    return functional.max_pool2d(layer(x.relu_()), 2)


def _fits_the_c_code(x: Tensor, layer: nn.Module) -> bool:
    channels, height, width = x.shape[1:]
    return (
        not torch.is_autocast_enabled("cpu")
        and x.requires_grad
        and type(x) is Tensor  # a subclass may have no memory
        and not torch.compiler.is_compiling()
        and channels in COMPILED_CHANNELS
        and height % 2 == width % 2 == 0
        and type(layer) is nn.Conv2d
        and layer.weight.shape == (channels, channels, 3, 3)
        and (layer.stride, layer.dilation, layer.padding) == ((1, 1), (1, 1), (0, 0))
        and layer.bias is not None
        and all(part.is_cpu and part.dtype == torch.float32 for part in (x, layer.weight, layer.bias))
        and not (layer._forward_pre_hooks or layer._forward_hooks or layer._backward_hooks)
    )


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        images, channels, height, width = x.shape
        side = weight.new_tensor(WINOGRAD)
        taps = weight.reshape(-1, BAND, channels, 9).transpose(1, 3).flatten(2)
        kernels = (torch.kron(side, side) @ taps).contiguous()
        cells = images, channels, height // 2 - 1, width // 2 - 1
        pooled = torch.empty(cells, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
        winners = torch.empty_like(pooled, dtype=torch.int64)
        # The ReLU is in here so that its backward pass needs no trip through memory of its own.
        inputs = _channels_last(x=x.relu_()) | {"weight": kernels, "bias": bias.contiguous()}
        _run("forward", x.shape, **inputs, pooled=pooled, winners=winners)
        return pooled, winners

    @staticmethod
    def vmap(_: Any, axes: tuple[int | None, ...], *tensors: Tensor) -> tuple[tuple[Tensor, Tensor], int]:
        def plain(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
            return functional.max_pool2d(functional.conv2d(x.relu_(), weight, bias), 2, return_indices=True)

        return torch.vmap(plain, axes)(*tensors), 0

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*inputs[:2], output[1])

    @staticmethod
    def backward(ctx: Any, to_pooled: Tensor, _: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight, winners = ctx.saved_tensors
        # With gradients on, as in torch.func, this pass may itself be differentiated.
        gradients = _dense_gradients if torch.is_grad_enabled() else _sparse_gradients
        return *gradients(x, weight, to_pooled, winners), to_pooled.sum((0, 2, 3))


def _dense_gradients(x: Tensor, weight: Tensor, to_pooled: Tensor, winners: Tensor) -> tuple[Tensor, Tensor]:
    sides = (x.shape[2] - 2, x.shape[3] - 2)
    zeros = to_pooled.new_zeros(*x.shape[:2], sides[0] * sides[1])
    to_output = zeros.scatter(2, winners.flatten(2), to_pooled.flatten(2)).unflatten(2, sides)
    to_x = conv2d_input(x.shape, weight, to_output) * (x != 0)
    return to_x, conv2d_weight(x.relu(), weight.shape, to_output)


def _sparse_gradients(x: Tensor, weight: Tensor, to_pooled: Tensor, winners: Tensor) -> tuple[Tensor, Tensor]:
    inputs = _channels_last(x=x, weight=weight, pooled=to_pooled, winners=winners)
    to_x, to_weight = x.new_empty(inputs["x"].shape), x.new_empty(min(len(x), PARTS), *inputs["weight"].shape)
    _run("backward", x.shape, **inputs, to_x=to_x, to_weight=to_weight)
    return to_x.permute(0, 3, 1, 2), to_weight.sum(0).permute(0, 3, 1, 2)
