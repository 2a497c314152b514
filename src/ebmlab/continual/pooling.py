"""A convolution and the max pooling after it, with a backward pass in C that skips the pooling's zeros."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_input, conv2d_weight

from ebmlab.compiled import load_compiled
from ebmlab.threads import run_on_all_threads

SPARSE_CHANNELS = range(32, 1025, 32)  # whose kernel rows are whole strips in pooling.c
PARTS = 8  # of a batch, for threads to share


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("images", "channels", "height", "width", "parts")),
        *((name, ctypes.c_void_p) for name in ("x", "weight", "to_pooled", "winners", "to_x", "to_weight")),
        ("parts_taken", ctypes.c_int64),
    )


def _compiled() -> Callable[[object], None] | None:
    library = load_compiled(f"{__package__}._pooling")
    return library.ebmlab_pooled_gradients if library and library.ebmlab_can_run() else None


def pooled_convolution(x: Tensor, layer: nn.Module) -> Tensor:
    """`max_pool2d(layer(x.relu_()), 2)`. No value decides the path, so a resumed run rounds alike."""
    if _can_be_sparse(x, layer) and _compiled():
        return _SparseBackward.apply(x, layer.weight, layer.bias)[0]
    return functional.max_pool2d(layer(x.relu_()), 2)


def _can_be_sparse(x: Tensor, layer: nn.Module) -> bool:
    channels, height, width = x.shape[1:]
    return (
        x.is_cpu
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and x.requires_grad
        and type(x) is Tensor  # a subclass may have no memory
        and not torch.compiler.is_compiling()
        and channels in SPARSE_CHANNELS
        and height % 2 == width % 2 == 0
        and type(layer) is nn.Conv2d
        and layer.weight.shape == (channels, channels, 3, 3)
        and (layer.stride, layer.dilation, layer.padding) == ((1, 1), (1, 1), (0, 0))
        and layer.bias is not None
        and not (layer._forward_pre_hooks or layer._forward_hooks or layer._backward_hooks)
    )


class _SparseBackward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        # The ReLU is in here so that its backward pass needs no trip through memory of its own.
        return functional.max_pool2d(functional.conv2d(x.relu_(), weight, bias), 2, return_indices=True)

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


def _sparse_gradients(x: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    images, channels = x.shape[:2]
    # The job holds bare addresses, so this list must outlive the call.
    arrays = [tensor.permute(0, 2, 3, 1).contiguous() for tensor in (x, *others)]
    to_x, to_weight = x.new_empty(arrays[0].shape), x.new_empty(min(images, PARTS), channels, 3, 3, channels)
    job = _Job(*x.shape, len(to_weight), *(array.data_ptr() for array in (*arrays, to_x, to_weight)))
    function = _compiled()
    assert function
    run_on_all_threads(function, ctypes.byref(job))
    return to_x.permute(0, 3, 1, 2), to_weight.sum(0).permute(0, 3, 1, 2)
