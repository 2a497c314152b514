"""These index tables tell the C kernel which inputs each output of a layer reads.

With these tables, one loop in C serves every stride, padding and dilation, forwards and backwards.
csrc/kernel.h defines the terms: position, tap, slot and run.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from ebmlab.sampling.native import library

Pair = tuple[int, int]  # (along the height, along the width)


@dataclass(frozen=True)
class Geometry:
    """Holds a convolution's spatial shape. A linear layer is one whose kernel covers its whole input."""

    input: Pair
    kernel: Pair
    output: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)


@lru_cache(maxsize=256)
def wire(geometry: Geometry) -> tuple[library.Wiring, library.Wiring]:
    """Build a layer's tables for the forward and for the backward pass."""
    input_height, input_width = geometry.input
    output_height, output_width = geometry.output

    # List every connection between an output position and an input position, except those to padding.
    out_y, out_x, tap_y, tap_x = np.indices((*geometry.output, *geometry.kernel)).reshape(4, -1)
    in_y = out_y * geometry.stride[0] - geometry.padding[0] + tap_y * geometry.dilation[0]
    in_x = out_x * geometry.stride[1] - geometry.padding[1] + tap_x * geometry.dilation[1]
    inside = (in_y >= 0) & (in_y < input_height) & (in_x >= 0) & (in_x < input_width)
    inputs = (in_y * input_width + in_x)[inside]
    outputs = (out_y * output_width + out_x)[inside]
    taps = (tap_y * geometry.kernel[1] + tap_x)[inside]

    # In the backward pass, neighbouring outputs reach one input through taps that are a stride apart, in
    # falling order. Storing the taps in that order makes the runs long.
    row, column = np.indices(geometry.kernel).reshape(2, -1)
    forward_order = np.arange(len(row))
    backward_order = np.lexsort((-column, column % geometry.stride[1], row))
    forward = _tables(output_height * output_width, outputs, inputs, taps, forward_order)
    backward = _tables(input_height * input_width, inputs, outputs, taps, backward_order)
    return forward, backward


def _tables(
    positions: int, targets: NDArray, sources: NDArray, taps: NDArray, tap_of_slot: NDArray
) -> library.Wiring:
    """Group the connections of one pass into runs.

    Args:
        positions: The number of positions that the pass writes.
        targets: The position that each connection writes.
        sources: The position that each connection reads.
        taps: The tap that each connection multiplies by.
        tap_of_slot: The order in which the kernel should store the taps.
    """
    order = np.lexsort((sources, targets))
    targets = targets[order]
    sources = sources[order]
    slot_of_tap = np.argsort(tap_of_slot)
    slots = slot_of_tap[taps[order]]

    continues_run = np.zeros(len(order), bool)
    continues_run[1:] = (np.diff(targets) == 0) & (np.diff(sources) == 1) & (np.diff(slots) == 1)
    starts = np.flatnonzero(~continues_run)
    lengths = np.diff(starts, append=len(order))
    runs = np.column_stack([sources[starts], slots[starts], lengths])
    first_run = np.searchsorted(targets[starts], np.arange(positions + 1))

    arrays = [np.ascontiguousarray(table, np.int32) for table in (first_run, runs, tap_of_slot)]
    wiring = library.Wiring(positions, *(array.ctypes.data for array in arrays))
    wiring.arrays = arrays  # the structure holds only their addresses, so this keeps them alive
    return wiring
