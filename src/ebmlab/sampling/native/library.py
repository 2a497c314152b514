"""Loading the compiled kernel. The structures mirror csrc/kernel.h."""

import ctypes
from ctypes import POINTER, c_double, c_float, c_int32, c_int64, c_uint64, c_void_p

from ebmlab.accel.compiled import load_compiled

BLOCK = 16
INSTRUCTION_SETS = ("portable", "avx2", "avx512")


class Wiring(ctypes.Structure):
    _fields_ = (
        ("positions", c_int32),
        *((name, c_void_p) for name in ("first_run", "runs", "tap_of_slot")),
    )


class Layer(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("in_channels", "out_channels", "taps", "activation")),
        ("weight", c_void_p),
        ("bias", c_void_p),
        ("forward", Wiring),
        ("backward", Wiring),
    )


class Chain(ctypes.Structure):
    _fields_ = (
        ("layers", POINTER(Layer)),
        ("depth", c_int32),
        ("steps", c_int32),
        *((name, c_float) for name in ("sign", "step_size", "noise", "grad_clip", "low", "high")),
        ("seed", c_uint64),
        *((name, c_int32) for name in ("reflect", "tied")),
        *((name, c_double) for name in ("ratio", "increment")),
    )


class Job(ctypes.Structure):
    _fields_ = (
        ("chain", POINTER(Chain)),
        ("x", c_void_p),
        *((name, c_int64) for name in ("rows", "rows_taken", "rows_done")),
    )


def load() -> ctypes.CDLL | None:
    return load_compiled(f"{__package__}._kernel")


def instruction_sets() -> tuple[str, ...]:
    """The builds that this processor can run, fastest last."""
    library = load()
    return INSTRUCTION_SETS[: library.ebmlab_instruction_sets()] if library else ()
