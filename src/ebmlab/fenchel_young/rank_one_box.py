"""The compiled `RankOneRoot`, for the case that training meets: float32 on the CPU, Gini on the box."""

import ctypes
from ctypes import c_float, c_int32, c_int64, c_void_p

import torch
from torch import Tensor

from ebmlab.compiled import load_compiled
from ebmlab.fenchel_young.domains import Box
from ebmlab.fenchel_young.omegas import Gini, Omega, SquaredNorm
from ebmlab.fenchel_young.solution import Solution


class _Settings(ctypes.Structure):
    _fields_ = (("curvature", c_float), ("slope", c_float), ("tolerance", c_float), ("iterations", c_int32))


def solve_compiled(omega: Omega, u: Tensor, a: Tensor, tolerance: float, iterations: int) -> Solution | None:
    """The argmax for u and a of one shape, or None where the C code does not apply."""
    library = load_compiled(f"{__package__}._rank_one_box")
    # Exact types, as a subclass may change the mathematics.
    if not (library and type(omega) in (Gini, SquaredNorm) and type(omega.domain) is Box):
        return None
    if not all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in (u, a)):
        return None
    assert isinstance(omega, Gini | SquaredNorm)
    u, a, batch = u.contiguous(), a.contiguous(), u.shape[:-1]
    p, residual, converged = u.new_empty(u.shape), u.new_empty(batch), u.new_empty(batch, dtype=torch.bool)
    used = library.ebmlab_rank_one_box(
        ctypes.byref(_Settings(omega.curvature, omega.slope, tolerance, min(iterations, 2**31 - 1))),
        c_int64(batch.numel()),
        c_int64(u.shape[-1]),
        *(c_void_p(tensor.data_ptr()) for tensor in (u, a, p, residual, converged)),
    )
    return Solution(p, residual, converged, used)
