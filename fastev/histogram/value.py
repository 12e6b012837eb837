"""The `Histogram` value."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from fastev.arithmetic import in_default_mode
from fastev.arrays import Array


@dataclasses.dataclass(frozen=True, eq=False, init=False, repr=False)
class Histogram:
    """Exact counts and statistics of some numbers. Make one with `Histogram.of`.

    `counts[i]` is the number of finite values from `edges[i]` up to `edges[i + 1]`. `num`, `min`,
    `max`, `sum`, `sum_squares` and `zeros` describe the finite values, those outside explicit
    edges included; with none, `min` is `inf` and `max` is `-inf`. `nans` and `infs` count the rest.
    """

    counts: Array
    edges: Array
    num: int
    min: float
    max: float
    sum: float
    sum_squares: float
    zeros: int
    nans: int
    infs: int

    def __init__(
        self,
        counts: Array,
        edges: Array,
        num: int = 0,
        min: float = math.inf,
        max: float = -math.inf,
        sum: float = 0.0,
        sum_squares: float = 0.0,
        zeros: int = 0,
        nans: int = 0,
        infs: int = 0,
    ) -> None:
        counts.setflags(write=False)
        fields = vars(self)  # A frozen dataclass's own way of setting them takes twice as long.
        fields["counts"], fields["edges"], fields["num"] = counts, edges, num
        fields["min"], fields["max"] = min, max
        fields["sum"], fields["sum_squares"] = sum, sum_squares
        fields["zeros"], fields["nans"], fields["infs"] = zeros, nans, infs

    @staticmethod
    def of(values: Any, bins: Any = "tensorflow") -> Histogram:
        """Count an array, tensor or list. `bins` is as in `SummaryWriter.add_histogram`."""
        from fastev.kernels.dispatch import histogram_of

        return histogram_of(values, bins)

    @in_default_mode
    def __add__(self, other: Histogram) -> Histogram:
        """The histogram of both sets of values. The edges must be equal."""
        if not isinstance(other, Histogram):
            return NotImplemented
        if self.edges is not other.edges and not np.array_equal(self.edges, other.edges):
            raise ValueError(
                "histograms with different edges cannot be merged; "
                "use the default edges, or pass the same edges as bins to both"
            )
        return Histogram(
            self.counts + other.counts,
            self.edges,
            self.num + other.num,
            min(self.min, other.min),
            max(self.max, other.max),
            self.sum + other.sum,
            self.sum_squares + other.sum_squares,
            self.zeros + other.zeros,
            self.nans + other.nans,
            self.infs + other.infs,
        )

    def __repr__(self) -> str:
        return (
            f"<Histogram of {self.num} values from {self.min:g} to {self.max:g}, "
            f"{self.zeros} zeros, {self.nans} NaN, {self.infs} infinite>"
        )
