"""Exact histograms in numpy.

Values are compared in their own precision against thresholds rounded up to it, which gives the
float64 answer (`Edges.thresholds`). There are three ways, each exact:

- A small array is sorted and searched, which has the least fixed cost.
- 8- and 16-bit values, and integers in a narrow range, are tallied and only then put in buckets.
- Anything else is measured a chunk at a time, and its finite values go to one of the `counters`.

`np.add.at` can count a little faster than `np.bincount`, but it holds the GIL, against the training
thread and against a second kernel thread.
"""

from __future__ import annotations

import collections
import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from fastev.histogram.edges import DEFAULT, Edges
from fastev.histogram.table import SLOTS
from fastev.histogram.tallies import NO_STATISTICS, Tallies
from fastev.histogram.value import Histogram
from fastev.inputs.arrays import Array, HostValues
from fastev.kernels.chunks import spread
from fastev.kernels.counters import BLOCK, Counter, counter_for, find_slots

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_SORT_BELOW = 8192
_PATTERNS_FROM = 1 << 16
_PER_THREAD = 1 << 18
_CHUNK = 1 << 19


def count(values: HostValues, edges: Edges) -> Histogram:
    """The histogram of the stored values."""
    data, table, _ = values
    if table is not None:
        if by_patterns(data, table):
            return fold_patterns(_tally(data, len(table)), table, edges)
        data = table.take(data.ravel("K"))
    dtype = float_type(data)
    if data.size < _SORT_BELOW:
        with np.errstate(all="ignore"):
            return _by_sorting(data.astype(dtype, order="K").ravel("K"), edges)
    if data.dtype.kind in "iu":
        least, greatest = data.min(), data.max()
        if (span := int(greatest) - int(least) + 1) <= min(_PATTERNS_FROM, data.size // 8):
            integers = least + np.arange(span, dtype=least.dtype)
            return fold_patterns(_tally(data, span, least), integers, edges)
        if max(-int(least), int(greatest)) <= 1 << 24:  # These are exact in float32.
            dtype = _FLOAT32

    def part(chunks: Iterable[Array]) -> Histogram:
        return _by_chunks(chunks, counter_for(dtype, edges), edges)

    return functools.reduce(operator.add, spread(part, data, dtype, _PER_THREAD, _CHUNK))


def tally_spans(joined: Array, bounds: Array) -> Tallies:
    """Of each span between `bounds`. None is empty, and they cover `joined`."""
    starts, rows = bounds[:-1], len(bounds) - 1
    index = np.empty(joined.size, np.intp)
    find_slots(joined, index, np.empty(joined.size, f"u{joined.itemsize}"))
    if rows > 1:
        index += np.arange(0, rows * SLOTS, SLOTS).repeat(bounds[1:] - starts)
    slots = np.bincount(index, minlength=rows * SLOTS).reshape(rows, SLOTS)
    del index  # The next array gets its memory, which is in the cache.
    with np.errstate(all="ignore"):
        statistics = _measure_spans(joined, starts)
        if not math.isfinite(statistics.sum()):
            for row in np.flatnonzero(~np.isfinite(statistics[:, :2]).all(1)):
                span = joined[bounds[row] : bounds[row + 1]]
                span = span[np.isfinite(span)]
                statistics[row] = _measure_spans(span, starts[:1]) if span.size else NO_STATISTICS
    return Tallies(slots, statistics)


def _measure_spans(joined: Array, starts: Array) -> Array:
    """`reduceat` adds each span by itself, so its sums do not depend on the others."""
    statistics, wide = np.empty((len(starts), 4)), joined.astype(np.float64)
    statistics[:, 0] = np.minimum.reduceat(joined, starts)
    statistics[:, 1] = np.maximum.reduceat(joined, starts)
    statistics[:, 2] = np.add.reduceat(wide, starts)
    wide *= wide
    statistics[:, 3] = np.add.reduceat(wide, starts)
    return statistics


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


def zeros_histogram(zeros: int, edges: Edges) -> Histogram:
    """The histogram of that many zeros."""
    return fold_patterns(np.array([zeros]), np.zeros(1), edges)


def sum_squares(values: HostValues) -> float:
    """Of all the stored values, finite or not."""
    data, table, _ = values

    def part(chunks: Iterable[Array]) -> float:
        return sum(_squares(chunk if table is None else table.take(chunk)) for chunk in chunks)

    dtype = float_type(data) if table is None else data.dtype
    return float(sum(spread(part, data, dtype, 4 * _PER_THREAD, _CHUNK)))


def _squares(chunk: Array) -> float:
    """In float32, as in `_sums`, unless the result shows that this overflowed or underflowed."""
    if chunk.dtype == _FLOAT32 and chunk.size >= _SORT_BELOW and not chunk.size % 8:
        rows = chunk.reshape(8, -1)
        squares = float(np.einsum("ij,ij->j", rows, rows).sum(dtype=np.float64))
        if 1e-24 < squares < math.inf:
            return squares
    return float(np.einsum("i,i->", chunk, chunk, dtype=np.float64))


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


def _tally(data: Array, span: int, least: Any = 0) -> Array:
    """How often each of `span` integers occurs, from `least` on."""

    def tally(chunks: Iterable[Array]) -> Array:
        counts, scratch = np.zeros(span, np.int64), np.empty(min(BLOCK, data.size), np.intp)
        for chunk in chunks:
            indices = scratch[: chunk.size]
            indices[:] = chunk - least if least else chunk
            counts += np.bincount(indices, minlength=span)
        return counts

    parts = spread(tally, data, data.dtype.newbyteorder("="), _PER_THREAD, BLOCK)
    return functools.reduce(operator.add, parts)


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


def _by_chunks(chunks: Iterable[Array], counter: Counter, edges: Edges) -> Histogram:
    low, high, total, squares = math.inf, -math.inf, 0.0, 0.0
    num = nans = infs = 0
    repeated: collections.Counter[float] = collections.Counter()
    for whole in chunks:
        chunk, common = _without_commonest(whole)
        if chunk is not whole:
            repeated[common] += whole.size - chunk.size
            if not chunk.size:
                continue
        finite, least, greatest = _finite(chunk)
        if finite is not chunk:
            found = int(np.count_nonzero(np.isnan(chunk)))
            nans, infs = nans + found, infs + chunk.size - finite.size - found
        if finite.size:
            for at in range(0, finite.size, BLOCK):
                counter.add(finite[at : at + BLOCK])
            part, part_squares = _sums(finite, max(-least, greatest))
            num, total, squares = num + finite.size, total + part, squares + part_squares
            low, high = min(low, least), max(high, greatest)
    counts, zeros = counter.result()
    result = Histogram(counts, edges.values, num, low, high, total, squares, zeros, nans, infs)
    if repeated:
        result += fold_patterns(np.array([*repeated.values()]), np.array([*repeated]), edges)
    return result


def _without_commonest(chunk: Array) -> tuple[Array, float]:
    """The chunk less a value that fills a third of it or more, if there is one, and that value.

    Equal values, such as the zeros after a ReLU, queue at one counter. A comparison counts them
    sooner. Indexing with the mask would be slow, since it branches on each value.
    """
    few = chunk[:: chunk.size // 64 | 1].tolist()  # To choose by. All are counted.
    [(common, times)] = collections.Counter(few).most_common(1)
    if 3 * times < len(few) or math.isnan(common):
        return chunk, common
    return chunk.take((chunk != common).nonzero()[0], mode="wrap"), common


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
