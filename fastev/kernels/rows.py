"""A kernel's result for one tensor, as a row of float64, which holds counts exactly up to 2**53.

    min, max, sum, sum of squares, num, zeros, infs | counts on fixed edges | counts on ranged edges

Two rows with the same edges merge by the least min, the greatest max, and adding all the rest.
NaN has no column, so that kernels may pad with it: the host knows how many values there were, and
so how many are missing. A sparse tensor's implicit zeros are in the range alone.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fastev.histogram.edges import Edges, even_edges, fine_edges, is_narrow
from fastev.histogram.value import Histogram
from fastev.inputs.arrays import Array
from fastev.kernels.numpy_kernel import zeros_histogram
from fastev.kernels.protocol import Plan
from fastev.runtime.arithmetic import in_default_mode

NUM, ZEROS, INFS, HEAD = 4, 5, 6, 7
"""The columns of those counts, and of the first bucket."""


def width(plan: Plan) -> int:
    return HEAD + plan.fixed + plan.ranged


def encode(whole: Histogram, fine: Histogram | None, plan: Plan) -> Array:
    """The row of a histogram on the plan's bins, with any counts on `fine_edges`."""
    row = np.zeros(width(plan))
    row[:NUM] = whole.min, whole.max, whole.sum, whole.sum_squares
    row[NUM:HEAD] = whole.num, whole.zeros, whole.infs
    row[HEAD : HEAD + len(whole.counts)] = whole.counts
    if fine:
        row[-plan.ranged :] = fine.counts
    return row


@in_default_mode
def decode(rows: Array, sizes: Sequence[Sequence[int]], plan: Plan) -> list[Histogram]:
    """The histogram in each row. `sizes` has how many values it stores, and how many it implies."""
    tallies = rows[:, NUM : width(plan)].astype(np.int64)
    heads = zip(rows[:, :NUM].tolist(), tallies[:, : HEAD - NUM].tolist(), strict=True)
    fixed, ranged = np.split(tallies[:, HEAD - NUM :], [plan.fixed], axis=1)
    found = []
    for at, ((low, high, total, squares), (num, zeros, infs)) in enumerate(heads):
        edges, source = plan.bins, ranged
        if isinstance(edges, int):
            edges = even_edges(low, high, edges)
        elif plan.zoom and low < high and is_narrow(low, high):
            edges = fine_edges(low, high)
        else:
            source = fixed
        assert isinstance(edges, Edges)
        stored, implied = sizes[at]
        nans = stored - num - infs
        one = Histogram(source[at], edges.values, num, low, high, total, squares, zeros, nans, infs)
        found.append(one + zeros_histogram(implied, edges) if implied else one)
    return found
