"""The default buckets as a table on a float's top bits.

A cell is the floats that share a sign, an exponent and four mantissa bits. It spans at most 6.25%
and the edges are 10% apart, so the bucket changes at most once inside it. Number the runs of bit
patterns that share a bucket as slots, with a slot of its own for each zero. Then

    slot = (bits + addend[bits >> shift]) >> shift

in wrapping integer arithmetic: the addend swaps the cell's number for its first slot, and is
offset so that the low bits carry into the next slot from exactly the pattern where that begins.
Infinities and NaN get slots that belong to no bucket.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from fastev.histogram.edges import DEFAULT
from fastev.inputs.arrays import Array

MANTISSA_BITS = 4
ZERO, INF, NAN = len(DEFAULT), len(DEFAULT) + 1, len(DEFAULT) + 2
ZERO_BUCKET = len(DEFAULT) // 2
SLOTS = 2 * (ZERO_BUCKET + 3)
"""For each sign, the positive first: zero, the buckets away from zero, infinity and NaN."""

LANES, LANE_STRIDE = 8, SLOTS + 12
"""The compiled kernel's rows of counters, and their distance, which is whole cache lines."""


class SlotTable(NamedTuple):
    shift: np.unsignedinteger[Any]
    addend: Array
    meaning: Array  # Of each slot: a bucket, ZERO, INF or NAN.


@functools.cache
def slot_table(dtype: np.dtype[Any]) -> SlotTable:
    """The table for float32 or float64."""
    bits = np.dtype(f"u{dtype.itemsize}")
    shift, one = bits.type(np.finfo(dtype).nmant - MANTISSA_BITS), bits.type(1)
    sign = one << bits.type(8 * dtype.itemsize - 1)
    thresholds = DEFAULT.thresholds(dtype).view(bits)
    infinity = thresholds[-1]
    # A positive bucket starts at its threshold. Patterns grow away from zero, so a negative one
    # starts just past the threshold of the bucket above it.
    positive = [[0, 1], thresholds[ZERO_BUCKET + 1 :], [infinity + one]]
    inner = thresholds[ZERO_BUCKET - 1 : 0 : -1] + one
    negative = [[sign, sign + one], inner, [sign + infinity, sign + infinity + one]]
    starts = np.concatenate([np.array(part, bits) for part in positive + negative])
    up, down = np.arange(ZERO_BUCKET, ZERO), np.arange(ZERO_BUCKET)[::-1]
    meaning = np.concatenate([[ZERO], up, [INF, NAN, ZERO], down, [INF, NAN]])

    first = np.arange(1 << (8 * dtype.itemsize - int(shift)), dtype=bits) << shift
    slot = np.searchsorted(starts, first, "right") - 1
    to_next = np.roll(starts, -1)[slot] - first
    carry = (one << shift) - np.minimum(to_next, one << shift)
    addend = (slot.astype(bits) << shift) - first + carry
    return SlotTable(shift, addend, meaning.astype(np.int64))
