"""What the fused kernel's host and device code agree on. It needs neither torch nor Triton."""

from __future__ import annotations

import numpy as np

from fastev.histogram.table import INF, ZERO, ZERO_BUCKET, slot_table
from fastev.inputs.arrays import Array
from fastev.kernels import rows

WARPS = 8
TILE = (4, 4 * 32 * WARPS)
"""What a program loads at once: four lines, with four neighbouring values for each thread."""

MOST_PROGRAMS = 2048
"""For one tensor. Their 32-bit counters hold the share of a tensor of up to 2**42 values."""

SLOTS = 2048
FIELDS = 4
PART = 4
"""How many statistics a program stores: min, max, sum and sum of squares."""

_VALUES_PER_PROGRAM = 1 << 16

SIGNATURES = {
    "count": ("*i64", "i64", "*i32", "*i32", "*fp64", "*fp64", "i64"),
    "finish": ("*i64", "*fp64", "*fp64", "i64"),
    "zoom": ("*i64", "i64", "*fp64", "i64"),
}
"""The types of each function's arguments. All are 64 bits wide."""


def table_of(entries: list[int]) -> Array:
    """From each tensor's address, size and type in turn: those, after its first program's number.

    A last entry has the number of programs. How many a tensor gets depends on its size alone.
    """
    table = np.zeros((len(entries) // 3 + 1, FIELDS), np.int64)
    table[:-1, 1:] = np.array(entries, np.int64).reshape(-1, 3)
    table[1:, 0] = np.minimum(table[:-1, 2] // _VALUES_PER_PROGRAM + 1, MOST_PROGRAMS).cumsum()
    return table


def constants() -> tuple[Array, Array]:
    """The `addend` and `columns` that `count` takes."""
    _, addend, meaning = slot_table(np.dtype(np.float32))
    columns = np.zeros((2, SLOTS), np.int32)
    bucket, head = columns[:, : len(meaning)]
    bucket[meaning < ZERO] = rows.HEAD + meaning[meaning < ZERO]
    bucket[meaning == ZERO] = rows.HEAD + ZERO_BUCKET
    head[meaning == ZERO], head[meaning == INF] = rows.ZEROS, rows.INFS
    return addend.view(np.int32), columns
