"""How the numpy kernel puts blocks of finite floats in buckets, for each kind of edges."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastev.histogram.edges import DEFAULT, Edges
from fastev.histogram.table import SLOTS, slot_table
from fastev.histogram.tallies import split_slots
from fastev.inputs.arrays import Array

BLOCK = 1 << 17
"""The most values that a counter takes at once, so that its indices stay in the cache."""


def counter_for(dtype: np.dtype[Any], edges: Edges) -> Counter:
    if edges is DEFAULT:
        return _TableCounter(dtype)
    return (_EvenCounter if _EvenCounter.fits(dtype, edges) else Counter)(dtype, edges)


class Counter:
    """Counts chunks of finite values on any edges, by sorting."""

    def __init__(self, dtype: np.dtype[Any], edges: Edges) -> None:
        self._thresholds = edges.thresholds(dtype)
        self._counts = np.zeros(len(edges), np.int64)
        self._zeros = 0

    def add(self, chunk: Array) -> None:
        ordered, zero = np.sort(chunk), chunk.dtype.type(0)
        self._zeros += int(ordered.searchsorted(zero, "right") - ordered.searchsorted(zero))
        self._counts += np.diff(ordered.searchsorted(self._thresholds))

    def result(self) -> tuple[Array, int]:
        """The counts, and the number of zeros."""
        return self._counts, self._zeros


class _EvenCounter(Counter):
    """Counts on even edges that cover the values: finds the nearest edge, then the side of it."""

    @staticmethod
    def fits(dtype: np.dtype[Any], edges: Edges) -> bool:
        """Whether rounding errors in `dtype` stay far below half a bucket."""
        low, high = float(edges.values[0]), float(edges.values[-1])
        width, largest = (high - low) / len(edges), max(-low, high)
        if not (edges.even and len(edges) <= 100_000 and width > 1e-30 and largest < 1e30):
            return False
        return abs(float(dtype.type(low)) - low) + largest * 1e-15 < width / 10

    def __init__(self, dtype: np.dtype[Any], edges: Edges) -> None:
        super().__init__(dtype, edges)
        self._low = dtype.type(edges.values[0])
        self._scale = dtype.type(len(edges) / (edges.values[-1] - edges.values[0]))

    def add(self, chunk: Array) -> None:
        self._zeros += int(np.count_nonzero(chunk == 0))
        scratch = chunk - self._low
        scratch *= self._scale
        scratch += 0.5
        nearest = scratch.astype(np.intp)
        nearest -= chunk < self._thresholds.take(nearest, out=scratch, mode="wrap")
        self._counts += np.bincount(nearest, minlength=len(self._counts))


class _TableCounter(Counter):
    """Counts on the default edges, by looking up each value's top bits."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._counts = np.zeros(SLOTS, np.int64)
        self._index = np.empty(BLOCK, np.intp)
        self._moved = np.empty(BLOCK, f"u{dtype.itemsize}")

    def add(self, chunk: Array) -> None:
        slots = find_slots(chunk, self._index[: chunk.size], self._moved[: chunk.size])
        self._counts += np.bincount(slots, minlength=SLOTS)

    def result(self) -> tuple[Array, int]:
        [counts], [others] = split_slots(self._counts[None])
        return counts, int(others[0])


def find_slots(floats: Array, index: Array, moved: Array) -> Array:
    """Fill `index` with each value's slot. `moved` is scratch, of unsigned integers as wide."""
    shift, addend, _ = slot_table(floats.dtype)
    bits = floats.view(addend.dtype)
    np.right_shift(bits, shift, out=index, casting="unsafe")
    addend.take(index, out=moved, mode="wrap")
    moved += bits
    np.right_shift(moved, shift, out=index, casting="unsafe")
    return index
