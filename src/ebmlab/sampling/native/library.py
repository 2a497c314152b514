"""Load the compiled kernel. The constants and structures mirror csrc/kernel.h, which explains them."""

import ctypes
from ctypes import POINTER, c_double, c_float, c_int32, c_int64, c_uint64, c_void_p

from ebmlab.accel.compiled import load_compiled

BLOCK = 16  # the kernel advances this many chains together
INSTRUCTION_SETS = ("portable", "avx2", "avx512")  # from slowest to fastest

# These are the kernel's codes for activations.
IDENTITY = 0
RELU = 1
SILU = 2


class Wiring(ctypes.Structure):
    """Holds the index tables for the forward or the backward pass of one layer."""

    _fields_ = (
        ("positions", c_int32),
        ("first_run", c_void_p),
        ("runs", c_void_p),
        ("tap_of_slot", c_void_p),
    )


class Layer(ctypes.Structure):
    """Describes a convolution or a linear layer, with its activation."""

    _fields_ = (
        ("in_channels", c_int32),
        ("out_channels", c_int32),
        ("taps", c_int32),
        ("activation", c_int32),
        ("weight", c_void_p),
        ("bias", c_void_p),
        ("forward", Wiring),
        ("backward", Wiring),
    )


class Chain(ctypes.Structure):
    """Holds the energy's layers and the sampler's settings."""

    _fields_ = (
        ("layers", POINTER(Layer)),
        ("depth", c_int32),
        ("steps", c_int32),
        ("sign", c_float),
        ("step_size", c_float),
        ("noise", c_float),
        ("grad_clip", c_float),
        ("low", c_float),
        ("high", c_float),
        ("seed", c_uint64),
        ("reflect", c_int32),
        ("tied", c_int32),
        ("ratio", c_double),
        ("increment", c_double),
    )


class Job(ctypes.Structure):
    """Holds a batch of chains, with the counters through which the threads share it out."""

    _fields_ = (
        ("chain", POINTER(Chain)),
        ("x", c_void_p),
        ("rows", c_int64),
        ("rows_taken", c_int64),
        ("rows_done", c_int64),
    )


def load() -> ctypes.CDLL | None:
    """Load the kernel, or return None if it was not built or is out of date."""
    return load_compiled(f"{__package__}._kernel")


def instruction_sets() -> tuple[str, ...]:
    """List the builds of the kernel that this processor can run, with the fastest last."""
    library = load()
    return INSTRUCTION_SETS[: library.ebmlab_instruction_sets()] if library else ()


def best_instruction_set() -> str:
    """Name the fastest build that this processor can run. The kernel must be available."""
    return instruction_sets()[-1]
