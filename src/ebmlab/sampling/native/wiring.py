"""Which input position meets which kernel tap at each output position, as tables for the kernel."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from ebmlab.sampling.native import library

Pair = tuple[int, int]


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
