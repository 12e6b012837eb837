"""Exact histograms in numpy.

Values are compared in their own precision against thresholds rounded up to it, which gives the
float64 answer (`Edges.thresholds`). Four ways to count, each exact:

- A small array is sorted and searched, which has the least fixed cost.
- 8- and 16-bit values are counted by bit pattern, and the patterns then put in buckets.
- On the default edges, wider values are looked up by their top bits (`cells`).
- On evenly spaced edges, arithmetic finds the nearest edge and one comparison the side of it.

Large arrays on other edges are sorted a chunk at a time. `np.add.at` can count a little faster than
`np.bincount`, but it holds the GIL, against the training thread and against a second kernel thread.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from fastev.arrays import Array, HostValues
from fastev.histogram.cells import MEANINGS, cells, split_tally
from fastev.histogram.chunks import spread
from fastev.histogram.edges import DEFAULT, Edges
from fastev.histogram.value import Histogram

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_SORT_BELOW = 8192
_PATTERNS_FROM = 1 << 16
_PER_THREAD = 1 << 18
_CHUNK = 1 << 18
_BLOCK = 1 << 17  # Counted at once, so that the indices stay in the cache.


def count(values: HostValues, edges: Edges) -> Histogram:
    """The histogram of the stored values."""
    data, table, _ = values
    if table is not None:
        if by_patterns(data, table):
            tallies = spread(
                _pattern_counter(len(table)), data, data.dtype, _PER_THREAD, 2 * _CHUNK
            )
            return fold_patterns(functools.reduce(operator.add, tallies), table, edges)
        data = table.take(data.ravel("K"))
    dtype = float_type(data)
    if data.size < _SORT_BELOW:
        with np.errstate(all="ignore"):
            return _by_sorting(data.astype(dtype, order="K").ravel("K"), edges)
    parts = spread(
        lambda chunks: _by_chunks(chunks, dtype, edges), data, dtype, _PER_THREAD, _CHUNK
    )
    return functools.reduce(operator.add, parts)


def finite_range(values: HostValues) -> tuple[float, float]:
    """The least and greatest finite stored value."""
    data, table, _ = values
    if table is not None:
        counted = count(values, DEFAULT)
        return counted.min, counted.max

    def ranges(chunks: Iterable[Array]) -> list[tuple[float, float]]:
        return [_finite(chunk)[1:] for chunk in chunks]

    parts = spread(ranges, data, float_type(data), 4 * _PER_THREAD, _CHUNK)
    lows, highs = zip((math.inf, -math.inf), *(r for part in parts for r in part), strict=True)
    return min(lows), max(highs)


def by_patterns(data: Array, table: Array) -> bool:
    """Whether there are enough values to repay going through all their possible patterns."""
    return data.size >= min(_PATTERNS_FROM, 16 * len(table))


def float_type(data: Array) -> np.dtype[Any]:
    """The type in which `data` is counted."""
    return _FLOAT32 if data.dtype.char == "f" else _FLOAT64


def fold_patterns(tally: Array, table: Array, edges: Edges) -> Histogram:
    """The histogram in which `table[i]` occurs `tally[i]` times."""
    seen = np.flatnonzero(tally != 0)
    times = tally[seen]
    with np.errstate(invalid="ignore"):  # Signalling NaN.
        values = table[seen].astype(np.float64)
    finite = np.isfinite(values)
    nans = infs = 0
    if not finite.all():
        nans, infs = int(times[np.isnan(values)].sum()), int(times[np.isinf(values)].sum())
        values, times = values[finite], times[finite]
    counts = np.zeros(len(edges) + 2, np.int64)
    np.add.at(counts, edges.thresholds(_FLOAT64).searchsorted(values, "right"), times)
    weighted = values * times
    return Histogram(
        counts[1:-1],
        edges.values,
        int(times.sum()),
        float(values.min(initial=math.inf)),
        float(values.max(initial=-math.inf)),
        float(weighted.sum()),
        float((weighted * values).sum()),
        int(times[values == 0].sum()),
        nans,
        infs,
    )


def _pattern_counter(patterns: int) -> Callable[[Iterable[Array]], Array]:
    def tally(chunks: Iterable[Array]) -> Array:
        counts = np.zeros(patterns, np.int64)
        for chunk in chunks:
            counts += np.bincount(chunk, minlength=patterns)
        return counts

    return tally


def _blocks(chunk: Array) -> Iterator[Array]:
    return (chunk[at : at + _BLOCK] for at in range(0, chunk.size, _BLOCK))


def _by_sorting(data: Array, edges: Edges) -> Histogram:
    """`data` is a flat copy, and is sorted in place."""
    data.sort()
    nans = infs = 0
    if data.size and not (math.isfinite(data[0]) and math.isfinite(data[-1])):
        nans, infs = int(np.isnan(data).sum()), int(np.isinf(data).sum())
        data = data[np.isfinite(data)]
    if not data.size:
        return Histogram(np.zeros(len(edges), np.int64), edges.values, nans=nans, infs=infs)
    thresholds = edges.thresholds(data.dtype)
    if data.size < thresholds.size:  # Look the shorter one up in the longer.
        counts = np.bincount(thresholds.searchsorted(data, "right"), None, len(thresholds) + 1)[
            1:-1
        ]
    else:
        counts = np.diff(data.searchsorted(thresholds))
    wide = data.astype(np.float64, copy=False)
    return Histogram(
        counts,
        edges.values,
        data.size,
        float(data[0]),
        float(data[-1]),
        float(np.add.reduce(wide)),
        float(wide.dot(wide)),  # Too short for BLAS to start its threads.
        data.size - int(np.count_nonzero(data)),
        nans,
        infs,
    )


def _by_chunks(chunks: Iterable[Array], dtype: np.dtype[Any], edges: Edges) -> Histogram:
    if edges is DEFAULT:
        counter: _Counter = _CellCounter(dtype, edges)
    else:
        counter = (_EvenCounter if _EvenCounter.fits(dtype, edges) else _Counter)(dtype, edges)
    low, high, total, squares = math.inf, -math.inf, 0.0, 0.0
    num = nans = infs = 0
    for chunk in chunks:
        finite, least, greatest = _finite(chunk)
        if finite is not chunk:
            found = int(np.count_nonzero(np.isnan(chunk)))
            nans, infs = nans + found, infs + chunk.size - finite.size - found
        if finite.size:
            for block in _blocks(finite):
                counter.add(block)
            part, part_squares = _sums(finite, max(-least, greatest))
            num, total, squares = num + finite.size, total + part, squares + part_squares
            low, high = min(low, least), max(high, greatest)
    counts, zeros = counter.result()
    return Histogram(counts, edges.values, num, low, high, total, squares, zeros, nans, infs)


def _finite(chunk: Array) -> tuple[Array, float, float]:
    """The finite values of a chunk, and their range."""
    low, high = float(chunk.min()), float(chunk.max())
    if math.isfinite(low) and math.isfinite(high):
        return chunk, low, high
    chunk = chunk[np.isfinite(chunk)]
    return chunk, float(chunk.min(initial=math.inf)), float(chunk.max(initial=-math.inf))


def _sums(chunk: Array, largest: float) -> tuple[float, float]:
    """The sum and the sum of squares, without BLAS, whose threads would compete with training."""
    if chunk.dtype == _FLOAT32 and 1e-14 < largest < 1e18:
        # Eight float32 terms lose at most 5e-7 of their magnitudes, and at this scale no square
        # overflows, and those that underflow are nothing beside the largest.
        whole = chunk.size & -8
        rows, rest = chunk[:whole].reshape(8, -1), chunk[whole:].tolist()
        total = np.einsum("i->", np.einsum("ij->j", rows).astype(np.float64))
        squares = np.einsum("i->", np.einsum("ij,ij->j", rows, rows).astype(np.float64))
        return float(total) + sum(rest), float(squares) + sum(x * x for x in rest)
    wide = chunk.astype(np.float64, copy=False)
    return float(np.einsum("i->", wide)), float(np.einsum("i,i->", wide, wide))


class _Counter:
    """Counts chunks of finite values on any edges, by sorting."""

    def __init__(self, dtype: np.dtype[Any], edges: Edges) -> None:
        self._thresholds = edges.thresholds(dtype)
        self._counts = np.zeros(len(edges), np.int64)
        self._zeros = 0

    def add(self, chunk: Array) -> None:
        self._zeros += int(np.count_nonzero(chunk == 0))
        self._count(chunk)

    def _count(self, chunk: Array) -> None:
        self._counts += np.diff(np.sort(chunk).searchsorted(self._thresholds))

    def result(self) -> tuple[Array, int]:
        return self._counts, self._zeros


class _EvenCounter(_Counter):
    """Counts on evenly spaced edges that cover all the values."""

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

    def _count(self, chunk: Array) -> None:
        scratch = chunk - self._low
        scratch *= self._scale
        scratch += 0.5
        nearest = scratch.astype(np.intp)
        nearest -= chunk < self._thresholds.take(nearest, out=scratch, mode="wrap")
        self._counts += np.bincount(nearest, minlength=len(self._counts))


class _CellCounter(_Counter):
    """Counts on the default edges."""

    def __init__(self, dtype: np.dtype[Any], edges: Edges) -> None:
        self._cells = cells(dtype)
        self._counts = np.zeros(len(self._cells.meaning), np.int64)
        self._index = np.empty(_BLOCK, np.intp)
        self._moved = np.empty(_BLOCK, self._cells.addend.dtype)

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
