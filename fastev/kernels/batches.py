"""Counting small host arrays together, since one alone is nearly all fixed cost.

They are joined and go through the kernel once. Each one's histogram is the same, to the last bit
of its sums, in any company and alone.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fastev.histogram.edges import DEFAULT, Bins
from fastev.histogram.tallies import Tallies
from fastev.histogram.value import Histogram
from fastev.inputs.arrays import Array, HostValues
from fastev.kernels import cpu
from fastev.kernels.numpy_kernel import by_patterns, float_type

SMALL = 1 << 15
"""The number of values from which an array repays its own fixed cost."""

_VALUES_AT_ONCE = 2 * SMALL  # So that the indices stay in the cache.


def is_small(values: HostValues, bins: Bins) -> bool:
    """Whether `count_together` takes these."""
    data, table, _ = values
    if bins is not DEFAULT or not 0 < data.size < SMALL:
        return False
    return table is None or not by_patterns(data, table)


def count_together(values: Sequence[HostValues]) -> list[Histogram]:
    """The histogram of each one's stored values, on the default edges."""
    arrays = [data if table is None else table.take(data.ravel("K")) for data, table, _ in values]
    found: dict[int, Histogram] = {}
    for places, sizes, tallies in tally_together([array.ravel("K") for array in arrays]):
        found.update(zip(places, tallies.histograms(sizes), strict=True))
    return [found[place] for place in range(len(arrays))]


def tally_together(flats: list[Array]) -> Iterator[tuple[list[int], list[int], Tallies]]:
    """For each dtype among these flat arrays: their places in the list, sizes and tallies."""
    alike: dict[np.dtype[Any], list[int]] = collections.defaultdict(list)
    for place, flat in enumerate(flats):
        alike[flat.dtype].append(place)
    for places in alike.values():
        arrays = [flats[place] for place in places]
        sizes = [array.size for array in arrays]
        bounds = np.array([0, *itertools.accumulate(sizes)], np.int64)
        first, parts = 0, []
        while first < len(arrays):
            end = int(bounds.searchsorted(bounds[first] + _VALUES_AT_ONCE, "right")) - 1
            with np.errstate(all="ignore"):
                joined = np.concatenate(
                    arrays[first:end], dtype=float_type(arrays[0]), casting="unsafe"
                )
            parts.append(cpu.kernel().tally_spans(joined, bounds[first : end + 1] - bounds[first]))
            first = end
        yield places, sizes, Tallies(*map(np.concatenate, zip(*parts, strict=True)))
