"""Exact histograms in compiled code, without the GIL. `jit_source` has that code."""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fastev.histogram.edges import DEFAULT, Edges
from fastev.histogram.table import LANE_STRIDE, LANES, SLOTS, slot_table
from fastev.histogram.tallies import NO_STATISTICS, Tallies
from fastev.histogram.value import Histogram
from fastev.inputs.arrays import Array, HostValues
from fastev.kernels import numpy_kernel
from fastev.kernels.chunks import is_flat, spread
from fastev.kernels.jit_loader import function
from fastev.runtime.threads import cores_to_use, run_together

_CHUNK = 1 << 20
_CHUNKS_PER_ROW = 64  # Far fewer than would overflow its 32-bit counts.
_SPAN = 1 << 16
_PER_THREAD = 1 << 17
_PATTERNS_PER_THREAD, _SQUARES_PER_THREAD = 1 << 20, 1 << 21


class JitKernel:
    """All arrays that it gives to the code are contiguous, aligned and in native byte order."""

    def __init__(self, code: dict[str, bytes]) -> None:
        def functions(name: str, arguments: int, *dtypes: str) -> dict[np.dtype[Any], Any]:
            return {np.dtype(one): function(code[f"{name}_{one}"], arguments) for one in dtypes}

        self._scan = functions("scan", 10, "float32", "float64")
        self._squares = functions("squares", 3, "float32", "float64")
        self._patterns = functions("patterns", 4, "uint8", "uint16")

    def count(self, values: HostValues, edges: Edges) -> Histogram:
        """The histogram of the stored values."""
        data, table, _ = values
        if table is not None:
            if numpy_kernel.by_patterns(data, table):
                work = functools.partial(self._tally_patterns, len(table))
                dtype = np.dtype(f"u{data.itemsize}")
                tallies = spread(work, data, dtype, _PATTERNS_PER_THREAD, _CHUNK)
                tally = functools.reduce(operator.add, tallies)
                return numpy_kernel.fold_patterns(tally, table, edges)
            data = table.take(data.ravel("K"))
        if edges is not DEFAULT or not data.size:
            return numpy_kernel.count(HostValues(data), edges)
        dtype = numpy_kernel.float_type(data)
        if is_flat(data, dtype):
            return self._by_spans(data.ravel("K"))

        def converted(chunks: Iterable[Array]) -> Histogram:
            return functools.reduce(operator.add, map(self._by_spans, chunks))

        return functools.reduce(operator.add, spread(converted, data, dtype, _CHUNK // 2, _CHUNK))

    def tally_spans(self, joined: Array, bounds: Array) -> Tallies:
        """Of each span between `bounds`."""
        found = Tallies.of_nothing(len(bounds) - 1)
        self._scanner(joined, bounds, found, SLOTS)(0)
        return found

    def sum_squares(self, values: HostValues) -> float:
        """Of all the stored values, finite or not."""
        data, table, _ = values
        if table is not None:
            return numpy_kernel.sum_squares(values)
        dtype = numpy_kernel.float_type(data)
        return sum(spread(self._sum_squares, data, dtype, _SQUARES_PER_THREAD, _CHUNK))

    def _by_spans(self, flat: Array) -> Histogram:
        """Each thread takes spans until none is left, so one that starts late holds nobody up."""
        bounds = np.arange(0, flat.size + _SPAN, _SPAN, dtype=np.int64)
        bounds[-1] = flat.size
        threads = min(cores_to_use(), flat.size // _PER_THREAD) if flat.size >= _PER_THREAD else 1
        slots, statistics = (
            np.zeros((threads, SLOTS), np.int64),
            NO_STATISTICS.repeat(len(bounds) - 1, 0),
        )
        run_together(self._scanner(flat, bounds, Tallies(slots, statistics), 0), threads)
        lows, highs, totals, squares = statistics.T.tolist()
        whole = np.array([[min(lows), max(highs), sum(totals), sum(squares)]])
        return Tallies(np.add.reduce(slots, keepdims=True), whole).histograms([flat.size])[0]

    def _scanner(
        self, values: Array, bounds: Array, found: Tallies, stride: int
    ) -> Callable[[int], None]:
        """What each thread calls with its first row of slots. It keeps all the arrays alive."""
        shift, addend, _ = slot_table(values.dtype)
        following = ctypes.c_int64()

        def scan(row: int) -> None:
            lanes, spans = np.zeros(LANES * LANE_STRIDE, np.uint32), len(bounds) - 1
            self._scan[values.dtype](
                *(values.ctypes.data, bounds.ctypes.data, spans),
                *(ctypes.addressof(following), addend.ctypes.data, int(shift)),
                *(found.statistics.ctypes.data, lanes.ctypes.data),
                *(found.slots[row].ctypes.data, stride),
            )

        return scan

    def _sum_squares(self, chunks: Iterable[Array]) -> float:
        total = ctypes.c_double()
        for chunk in chunks:
            self._squares[chunk.dtype](chunk.ctypes.data, chunk.size, ctypes.addressof(total))
        return total.value

    def _tally_patterns(self, patterns: int, chunks: Iterable[Array]) -> Array:
        tally, stride = np.zeros(patterns, np.int64), patterns + 16  # Rows differ in cache sets.
        rows = np.zeros((4, stride), np.uint32)
        for number, chunk in enumerate(chunks, 1):
            self._patterns[chunk.dtype](chunk.ctypes.data, chunk.size, rows.ctypes.data, stride)
            if number % _CHUNKS_PER_ROW == 0:
                tally += rows.sum(0, np.uint32)[:patterns]
                rows[:] = 0
        tally += rows.sum(0, np.uint32)[:patterns]
        return tally
