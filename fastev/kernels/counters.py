"""How the numpy kernel puts blocks of finite floats in buckets, for each kind of edges."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastev.arrays import Array
from fastev.histogram.edges import DEFAULT, Edges
from fastev.histogram.table import MEANINGS, cells, split_tally

BLOCK = 1 << 17
"""The most values that a counter takes at once, so that its indices stay in the cache."""

_SIMD = np.show_config("dicts").get("SIMD Extensions", {})
SORTS_QUICKLY = not {"X86_V4", "AVX512_SKX"}.isdisjoint(
    [*_SIMD.get("baseline", ()), *_SIMD.get("found", ())]
)
"""With AVX-512, sorting float32 beats the table where many values are equal, as after a ReLU."""


def probe(data: Array) -> list[float]:
    """A few of the values, to choose a way of counting. Whichever it is, all are counted."""
    return list(data.flat[:: data.size // 24 | 1].tolist())


def _repetitive(data: Array) -> bool:
    few = probe(data)
    return len(set(few)) < 0.8 * len(few)


def counter_for(data: Array, dtype: np.dtype[Any], edges: Edges) -> Counter:
    if SORTS_QUICKLY and dtype == np.float32 and _repetitive(data):
        return Counter(dtype, edges)
    if edges is DEFAULT:
        return _CellCounter(dtype)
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


class _CellCounter(Counter):
    """Counts on the default edges, by looking up each value's top bits."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._cells = cells(dtype)
        self._counts = np.zeros(len(self._cells.meaning), np.int64)
        self._index = np.empty(BLOCK, np.intp)
        self._moved = np.empty(BLOCK, self._cells.addend.dtype)

    def add(self, chunk: Array) -> None:
        shift, addend, _ = self._cells
        bits = chunk.view(addend.dtype)
        index, moved = self._index[: chunk.size], self._moved[: chunk.size]
        np.right_shift(bits, shift, out=index, casting="unsafe")
        addend.take(index, out=moved, mode="wrap")
        moved += bits
        np.right_shift(moved, shift, out=index, casting="unsafe")
        self._counts += np.bincount(index, minlength=len(self._counts))

    def result(self) -> tuple[Array, int]:
        tally = np.zeros(MEANINGS, np.int64)
        np.add.at(tally, self._cells.meaning, self._counts)
        return split_tally(tally)[:2]
