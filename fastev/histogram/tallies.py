"""What the host's kernels find with the slot table, for any number of arrays at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastev.histogram.edges import DEFAULT
from fastev.histogram.table import SLOTS, ZERO_BUCKET
from fastev.histogram.value import Histogram
from fastev.inputs.arrays import Array

NO_STATISTICS = np.array([[np.inf, -np.inf, 0.0, 0.0]])
_NO_BUCKET = np.array([0, -2, -1])


class Tallies(NamedTuple):
    """A row for each array."""

    slots: Array  # How many values are in each.
    statistics: Array  # The min, max, sum and sum of squares of the finite values.

    @staticmethod
    def of_nothing(rows: int) -> Tallies:
        return Tallies(np.zeros((rows, SLOTS), np.int64), NO_STATISTICS.repeat(rows, 0))

    def histograms(self, sizes: Sequence[int]) -> list[Histogram]:
        """Given how many values each array has."""
        counts, others = split_slots(self.slots)
        edges, rows = DEFAULT.values, (counts, sizes, self.statistics.tolist(), others.tolist())
        return [
            Histogram(row, edges, size - nans - infs, low, high, total, squares, zeros, nans, infs)
            for row, size, (low, high, total, squares), (zeros, infs, nans) in zip(
                *rows, strict=True
            )
        ]


def split_slots(slots: Array) -> tuple[Array, Array]:
    """Rows of counts by slot as rows by bucket, and rows of the zeros, infinities and NaN."""
    signs = slots.reshape(len(slots), 2, -1)
    counts = np.concatenate([signs[:, 1, ZERO_BUCKET:0:-1], signs[:, 0, 1:-2]], axis=1)
    others = np.add.reduce(signs.take(_NO_BUCKET, 2), 1)
    counts[:, ZERO_BUCKET] += others[:, 0]
    return counts, others
