"""Exact histograms in compiled code, without the GIL. Importing this compiles or loads it.

It counts with the `slot_table`, like the numpy kernel, a cache-sized block at a time, so each
value comes from memory once. Neighbouring values go to different rows of counts: otherwise a run
of equal values, such as the zeros after a ReLU, would wait on one counter.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numba
import numpy as np

from fastev.histogram.edges import DEFAULT, Edges
from fastev.histogram.table import MANTISSA_BITS, SLOTS, slot_table
from fastev.histogram.tallies import Tallies
from fastev.histogram.value import Histogram
from fastev.inputs.arrays import Array, HostValues
from fastev.kernels import numpy_kernel
from fastev.kernels.chunks import spread

_BLOCK = 4096
_LANES, _STRIDE = 8, SLOTS + 12  # Whole cache lines.
_CHUNK = 1 << 20
_CHUNKS_PER_ROW = 64  # Far fewer than would overflow its 32-bit counts.
_PER_THREAD = 3 << 17  # Fewer are counted before a helper gets a core from torch's threads.
_PATTERNS_PER_THREAD, _SQUARES_PER_THREAD = 1 << 20, 1 << 21


def _compiled(*signatures: Any, **options: Any) -> Callable[[Any], Any]:
    def compile(function: Any) -> Any:
        try:
            return numba.njit(list(signatures), nogil=True, cache=True, **options)(function)
        except (RuntimeError, OSError):  # There is nowhere to keep the code.
            return numba.njit(list(signatures), nogil=True, **options)(function)

    return compile


def _input(kind: Any) -> Any:
    return numba.types.Array(kind, 1, "C", readonly=True)


_WIDTHS = [(numba.float32, numba.uint32), (numba.float64, numba.uint64)]
_ROWS, _BOUNDS, _STATISTICS = numba.uint32[:, ::1], numba.int64[::1], numba.float64[::1]
_TALLIES = numba.int64[:, ::1]


@_compiled(
    *[numba.boolean(_input(f), u[::1], _STATISTICS) for f, u in _WIDTHS],
    fastmath={"reassoc", "contract"},
)
def _measure(block: Array, scratch: Array, statistics: Array) -> bool:
    """Add to min, max, sum and sum of squares, unless there is a NaN or an infinity.

    Comparisons of floats do not vectorise, so the extremes are found among the bit patterns.
    """
    kind = scratch.dtype.type
    bits = block.view(scratch.dtype)
    sign = kind(kind(1) << kind(8 * block.itemsize - 1))
    least = most = bits[0]
    most_positive = kind(bits[0] ^ sign)
    for i in range(block.size):
        least, most = min(least, bits[i]), max(most, bits[i])
        most_positive = max(most_positive, kind(bits[i] ^ sign))
    scratch[0] = most if most >= sign else least
    scratch[1] = most_positive ^ sign if most_positive >= sign else least
    extremes = scratch.view(block.dtype)
    low, high = extremes[0], extremes[1]
    if not (np.isfinite(low) and np.isfinite(high)):
        return False
    total = squares = 0.0
    for i in range(block.size):
        wide = np.float64(block[i])
        total += wide
        squares += wide * wide
    statistics[0], statistics[1] = min(statistics[0], low), max(statistics[1], high)
    statistics[2] += total
    statistics[3] += squares
    return True


@_compiled(*[numba.void(_input(u), _ROWS) for u in (numba.uint8, numba.uint16)])
def _count_indices(indices: Array, rows: Array) -> None:
    """Four are read before any is counted, or the processor waits in case a count changes one."""
    for group in range(indices.size >> 2):
        at = np.uint32(group) * np.uint64(4)
        a, b = indices[at], indices[at + np.uint64(1)]
        c, d = indices[at + np.uint64(2)], indices[at + np.uint64(3)]
        rows[0, a] += 1
        rows[1, b] += 1
        rows[2, c] += 1
        rows[3, d] += 1
    for index in indices[indices.size & -4 :]:
        rows[0, index] += 1


@_compiled(*[numba.void(_input(f), _input(u), numba.uint32[::1]) for f, u in _WIDTHS])
def _count_slots(block: Array, addend: Array, lanes: Array) -> None:
    """As `_count_indices`, but the shift and the places of the rows are constants in the code."""
    kind, bits = addend.dtype.type, block.view(addend.dtype)
    shift = kind(np.finfo(block.dtype).nmant - MANTISSA_BITS)
    for group in range(bits.size // _LANES):
        for lane in range(0, _LANES, 4):
            at, row = np.uint64(np.uint32(group) * _LANES + lane), np.uint64(lane * _STRIDE)
            a, b = bits[at], bits[at + np.uint64(1)]
            c, d = bits[at + np.uint64(2)], bits[at + np.uint64(3)]
            a, b = kind(a + addend[a >> shift]), kind(b + addend[b >> shift])
            c, d = kind(c + addend[c >> shift]), kind(d + addend[d >> shift])
            lanes[row + (a >> shift)] += 1
            lanes[row + np.uint64(_STRIDE) + (b >> shift)] += 1
            lanes[row + np.uint64(2 * _STRIDE) + (c >> shift)] += 1
            lanes[row + np.uint64(3 * _STRIDE) + (d >> shift)] += 1
    for a in bits[bits.size & -_LANES :]:
        lanes[kind(a + addend[a >> shift]) >> shift] += 1


@_compiled(*[numba.void(_input(f), _input(u), numba.int64[::1]) for f, u in _WIDTHS])
def _count_few(block: Array, addend: Array, tally: Array) -> None:
    kind = addend.dtype.type
    shift = kind(np.finfo(block.dtype).nmant - MANTISSA_BITS)
    for a in block.view(addend.dtype):
        tally[kind(a + addend[a >> shift]) >> shift] += 1


@_compiled(
    *[
        numba.void(_input(f), _BOUNDS, _input(u), _TALLIES, numba.float64[:, ::1])
        for f, u in _WIDTHS
    ]
)
def _scan(values: Array, bounds: Array, addend: Array, tallies: Array, statistics: Array) -> None:
    """Add each span between `bounds` to its row of `tallies` and of `statistics`."""
    lanes, scratch = np.empty(_LANES * _STRIDE, np.uint32), np.empty(2, addend.dtype)
    for span in range(bounds.size - 1):
        tally, found = tallies[span], statistics[span]
        laned = bounds[span + 1] - bounds[span] >= _BLOCK  # Fewer do not repay adding the lanes up.
        if laned:
            lanes.fill(0)
        for start in range(bounds[span], bounds[span + 1], _BLOCK):
            block = values[start : min(start + _BLOCK, bounds[span + 1])]
            # Counting comes first, since it is slow enough to hide the wait for memory.
            if laned:
                _count_slots(block, addend, lanes)
            else:
                _count_few(block, addend, tally)
            if not _measure(block, scratch, found):
                finite = block[np.isfinite(block)]
                if finite.size:
                    _measure(finite, scratch, found)
        for slot in range(SLOTS if laned else 0):
            total = np.uint32(0)
            for lane in range(_LANES):
                total = np.uint32(total + lanes[lane * _STRIDE + slot])
            tally[slot] += total


@_compiled(*[numba.float64(_input(f)) for f, _ in _WIDTHS], fastmath={"reassoc", "contract"})
def _squares(values: Array) -> float:
    squares = 0.0
    for i in range(values.size):
        wide = np.float64(values[i])
        squares += wide * wide
    return squares


def sum_squares(values: HostValues) -> float:
    """Of all the stored values, finite or not."""
    data, table, _ = values
    if table is not None:
        return numpy_kernel.sum_squares(values)
    dtype = numpy_kernel.float_type(data)
    parts = spread(
        lambda chunks: sum(map(_squares, chunks)), data, dtype, _SQUARES_PER_THREAD, _CHUNK
    )
    return float(sum(parts))


def count(values: HostValues, edges: Edges) -> Histogram:
    """The histogram of the stored values."""
    data, table, _ = values
    if table is not None:
        if numpy_kernel.by_patterns(data, table):
            work = functools.partial(_tally_patterns, len(table))
            tallies = spread(work, data, data.dtype, _PATTERNS_PER_THREAD, _CHUNK)
            return numpy_kernel.fold_patterns(functools.reduce(operator.add, tallies), table, edges)
        data = table.take(data.ravel("K"))
    if edges is not DEFAULT:
        return numpy_kernel.count(HostValues(data), edges)
    dtype = numpy_kernel.float_type(data)
    parts = spread(functools.partial(_by_table, dtype), data, dtype, _PER_THREAD, _CHUNK)
    return functools.reduce(operator.add, parts)


def _tally_patterns(patterns: int, chunks: Iterable[Array]) -> Array:
    tally = np.zeros(patterns, np.int64)
    rows = np.zeros((4, patterns + 16), np.uint32)  # Padded, so that rows differ in cache sets.
    for number, chunk in enumerate(chunks, 1):
        _count_indices(chunk, rows)
        if number % _CHUNKS_PER_ROW == 0:
            tally += rows.sum(0, np.uint32)[:patterns]
            rows[:] = 0
    tally += rows.sum(0, np.uint32)[:patterns]
    return tally


def tally_spans(joined: Array, bounds: Array) -> Tallies:
    """Of each span between `bounds`."""
    found = Tallies.of_nothing(len(bounds) - 1)
    _scan(joined, bounds, slot_table(joined.dtype).addend, *found)
    return found


def _by_table(dtype: np.dtype[Any], chunks: Iterable[Array]) -> Histogram:
    addend, found, size = slot_table(dtype).addend, Tallies.of_nothing(1), 0
    for chunk in chunks:
        _scan(chunk, np.array([0, chunk.size], np.int64), addend, *found)
        size += chunk.size
    return found.histograms([size])[0]
