"""Exact histograms in compiled code, without the GIL. `jit_source` has that code."""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from fastev.histogram.edges import DEFAULT, Edges
from fastev.histogram.table import LANE_STRIDE, LANES, slot_table
from fastev.histogram.tallies import Tallies
from fastev.histogram.value import Histogram
from fastev.inputs.arrays import Array, HostValues
from fastev.kernels import numpy_kernel
from fastev.kernels.chunks import spread
from fastev.kernels.jit_loader import function

_CHUNK = 1 << 20
_CHUNKS_PER_ROW = 64  # Far fewer than would overflow its 32-bit counts.
_PER_THREAD = 3 << 17  # Fewer are counted before a helper gets a core from torch's threads.
_PATTERNS_PER_THREAD, _SQUARES_PER_THREAD = 1 << 20, 1 << 21


class JitKernel:
    """All arrays that it gives to the code are contiguous, aligned and in native byte order."""

    def __init__(self, code: dict[str, bytes]) -> None:
        def functions(name: str, arguments: int, *dtypes: str) -> dict[np.dtype[Any], Any]:
            return {np.dtype(one): function(code[f"{name}_{one}"], arguments) for one in dtypes}

        self._scan = functions("scan", 7, "float32", "float64")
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
        if edges is not DEFAULT:
            return numpy_kernel.count(HostValues(data), edges)
        parts = spread(self._by_table, data, numpy_kernel.float_type(data), _PER_THREAD, _CHUNK)
        return functools.reduce(operator.add, parts)

    def tally_spans(self, joined: Array, bounds: Array) -> Tallies:
        """Of each span between `bounds`."""
        found = Tallies.of_nothing(len(bounds) - 1)
        self._add_spans(joined, bounds, found)
        return found

    def sum_squares(self, values: HostValues) -> float:
        """Of all the stored values, finite or not."""
        data, table, _ = values
        if table is not None:
            return numpy_kernel.sum_squares(values)
        dtype = numpy_kernel.float_type(data)
        return sum(spread(self._sum_squares, data, dtype, _SQUARES_PER_THREAD, _CHUNK))

    def _add_spans(self, values: Array, bounds: Array, found: Tallies) -> None:
        lanes, addend = np.zeros(LANES * LANE_STRIDE, np.uint32), slot_table(values.dtype).addend
        first, places, *rest = (one.ctypes.data for one in (values, bounds, addend, lanes, *found))
        self._scan[values.dtype](first, places, len(bounds) - 1, *rest)

    def _by_table(self, chunks: Iterable[Array]) -> Histogram:
        found, size = Tallies.of_nothing(1), 0
        for chunk in chunks:
            self._add_spans(chunk, np.array([0, chunk.size], np.int64), found)
            size += chunk.size
        return found.histograms([size])[0]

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
