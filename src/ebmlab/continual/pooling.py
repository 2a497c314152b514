"""Fuse a 3 × 3 convolution with the 2 × 2 max pooling after it, and compute both in C where possible.

The forward pass uses Winograd's method, and the backward pass skips the zeros that pooling leaves in the
gradient. csrc/pooling.h introduces the C code. Whatever it does not support falls back to PyTorch.
"""

import ctypes
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_input, conv2d_weight

from ebmlab.accel.compiled import load_compiled
from ebmlab.accel.threads import run_on_all_threads

LIBRARY = f"{__package__}._pooling"
# The forward pass computes this many output channels together. It must equal BAND in csrc/winograd.h.
BAND = 32
# With more than 512 channels, the C code could overflow a thread's stack.
COMPILED_CHANNELS = range(BAND, 513, BAND)
# The backward pass divides a batch into this many parts. That is fixed, so no sum depends on the threads.
BATCH_PARTS = 8
# Winograd's matrix G. A 3 × 3 kernel g is transformed to the 4 × 4 kernel G g Gᵀ.
WINOGRAD_KERNEL_TRANSFORM = ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1))


class _Job(ctypes.Structure):
    """Mirrors `Job` in csrc/pooling.h, which documents the fields."""

    _fields_ = (
        ("images", ctypes.c_int64),
        ("channels", ctypes.c_int64),
        ("height", ctypes.c_int64),
        ("width", ctypes.c_int64),
        ("parts", ctypes.c_int64),
        ("x", ctypes.c_void_p),
        ("weight", ctypes.c_void_p),
        ("pooled", ctypes.c_void_p),
        ("winners", ctypes.c_void_p),
        ("bias", ctypes.c_void_p),
        ("to_x", ctypes.c_void_p),
        ("to_weight", ctypes.c_void_p),
        ("parts_taken", ctypes.c_int64),
    )


def available_builds() -> tuple[str, ...]:
    """List the builds of the C code that this processor can run, with the fastest last."""
    library = load_compiled(LIBRARY)
    if library is None:
        return ()
    return ("narrow", "wide")[: library.ebmlab_builds()]


def pooled_convolution(x: Tensor, layer: nn.Module) -> Tensor:
    """Compute `max_pool2d(layer(x.relu_()), 2)` for `(B, C, H, W)` activations, which it overwrites.

    The C code rounds differently from PyTorch. The choice between them never depends on a tensor's
    values, so a resumed run makes the same choice.
    """
    if _is_supported_input(x) and _is_supported_layer(layer, channels=x.shape[1]) and available_builds():
        pooled, _ = _PooledConvolution.apply(x, layer.weight, layer.bias)
        return pooled
    return functional.max_pool2d(layer(x.relu_()), 2)


def _is_supported_input(x: Tensor) -> bool:
    channels, height, width = x.shape[1:]
    return (
        not torch.is_autocast_enabled("cpu")
        and x.requires_grad
        and type(x) is Tensor  # A subclass, such as a fake tensor, may have no memory to point to.
        and not torch.compiler.is_compiling()
        and channels in COMPILED_CHANNELS
        and height % 2 == 0
        and width % 2 == 0
        and _is_cpu_float32(x)
    )


def _is_supported_layer(layer: nn.Module, channels: int) -> bool:
    return (
        type(layer) is nn.Conv2d
        and layer.weight.shape == (channels, channels, 3, 3)
        and layer.stride == (1, 1)
        and layer.dilation == (1, 1)
        and layer.padding == (0, 0)
        and layer.bias is not None
        and _is_cpu_float32(layer.weight)
        and _is_cpu_float32(layer.bias)
        # The C code never calls the layer, so its hooks would not run.
        and not (layer._forward_pre_hooks or layer._forward_hooks or layer._backward_hooks)
    )


def _is_cpu_float32(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32


def _run_pass(direction: str, input_shape: torch.Size, **arrays: Tensor) -> None:
    """Run the "forward" or "backward" pass in C. Each keyword names the field of `_Job` that it fills."""
    images, channels, height, width = input_shape
    addresses = {name: array.data_ptr() for name, array in arrays.items()}
    job = _Job(images, channels, height, width, min(images, BATCH_PARTS), **addresses)
    function = getattr(load_compiled(LIBRARY), f"ebmlab_{direction}_{available_builds()[-1]}")
    run_on_all_threads(function, ctypes.byref(job))


def _channels_last(tensor: Tensor) -> Tensor:
    """Return the contiguous `(N, H, W, C)` form of an `(N, C, H, W)` tensor, which the C code expects."""
    return tensor.permute(0, 2, 3, 1).contiguous()


def _winograd_kernels(weight: Tensor) -> Tensor:
    """Transform a convolution's 3 × 3 kernels, and lay them out as csrc/winograd.h describes."""
    transform = weight.new_tensor(WINOGRAD_KERNEL_TRANSFORM)
    taps = weight.reshape(-1, BAND, weight.shape[1], 9).transpose(1, 3).flatten(2)
    return (torch.kron(transform, transform) @ taps).contiguous()


class _PooledConvolution(torch.autograd.Function):
    """Returns the pooled values and their `winners`: the flat position at which each maximum was found."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        images, channels, height, width = x.shape
        shape = (images, channels, height // 2 - 1, width // 2 - 1)
        pooled = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
        winners = torch.empty_like(pooled, dtype=torch.int64)
        # The ReLU is part of this function, so that its gradient needs no separate pass over memory.
        _run_pass(
            "forward",
            x.shape,
            x=_channels_last(x.relu_()),
            weight=_winograd_kernels(weight),
            bias=bias.contiguous(),
            pooled=pooled,
            winners=winners,
        )
        return pooled, winners

    @staticmethod
    def vmap(_: Any, axes: tuple[int | None, ...], *tensors: Tensor) -> tuple[tuple[Tensor, Tensor], int]:
        """Fall back to PyTorch under `torch.vmap`, whose batched tensors the C code cannot read."""

        def plain(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
            return functional.max_pool2d(functional.conv2d(x.relu_(), weight, bias), 2, return_indices=True)

        return torch.vmap(plain, axes)(*tensors), 0

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
        x, weight, _ = inputs
        _, winners = output
        ctx.save_for_backward(x, weight, winners)

    @staticmethod
    def backward(ctx: Any, grad_pooled: Tensor, _: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight, winners = ctx.saved_tensors
        # If gradients are enabled, as they are in torch.func, this pass may itself be differentiated.
        gradients = _dense_gradients if torch.is_grad_enabled() else _sparse_gradients
        grad_x, grad_weight = gradients(x, weight, grad_pooled, winners)
        return grad_x, grad_weight, grad_pooled.sum((0, 2, 3))


def _dense_gradients(
    x: Tensor, weight: Tensor, grad_pooled: Tensor, winners: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute the gradients of `x` and `weight` with PyTorch operations, which are differentiable."""
    images, channels, height, width = x.shape
    output_size = (height - 2, width - 2)
    zeros = grad_pooled.new_zeros(images, channels, output_size[0] * output_size[1])
    grad_output = zeros.scatter(2, winners.flatten(2), grad_pooled.flatten(2)).unflatten(2, output_size)
    # The forward pass has applied the ReLU to `x` in place, so its zeros mark the inactive units.
    grad_x = conv2d_input(x.shape, weight, grad_output) * (x != 0)
    return grad_x, conv2d_weight(x.relu(), weight.shape, grad_output)


def _sparse_gradients(
    x: Tensor, weight: Tensor, grad_pooled: Tensor, winners: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute the gradients of `x` and `weight` in C, from the pooling's winners only."""
    x_last, weight_last = _channels_last(x), _channels_last(weight)
    grad_x = x.new_empty(x_last.shape)
    grad_weight_parts = x.new_empty(min(len(x), BATCH_PARTS), *weight_last.shape)
    _run_pass(
        "backward",
        x.shape,
        x=x_last,
        weight=weight_last,
        pooled=_channels_last(grad_pooled),
        winners=_channels_last(winners),
        to_x=grad_x,
        to_weight=grad_weight_parts,
    )
    return grad_x.permute(0, 3, 1, 2), grad_weight_parts.sum(0).permute(0, 3, 1, 2)
