"""The Histograms and Distributions dashboards.

A message lists each bucket's right limit, and readers take the previous limit as its left one. So
an empty bucket leads (tbparse insists on it), with the least value as its limit: with a lower one,
the Time Series view draws part of the first bucket outside its range and loses that mass.
"""

from __future__ import annotations

import numpy as np

from fastev._proto.wire_pb2 import HistogramProto, Summary
from fastev.arrays import Array, describe, to_float, to_reals
from fastev.histogram import Histogram
from fastev.histogram.edges import is_default


def histogram_summary(tag: str, histogram: Histogram, max_bins: int | None = None) -> Summary:
    """`histogram` must hold a finite value."""
    summary = Summary()
    proto = summary.value.add(tag=tag).histo
    proto.min, proto.max, proto.num = histogram.min, histogram.max, histogram.num
    proto.sum, proto.sum_squares = histogram.sum, histogram.sum_squares
    left, limits, counts = _buckets(histogram, max_bins)
    if limits[-1] == np.inf:
        limits[-1] = histogram.max
    proto.bucket_limit.extend([max(left, histogram.min), *limits])
    proto.bucket.extend([0.0, *counts])
    return summary


def _buckets(histogram: Histogram, max_bins: int | None) -> tuple[float, list[float], list[float]]:
    """The left edge, right limits and counts of the buckets from the first occupied to the last."""
    occupied = histogram.counts.nonzero()[0]
    if not occupied.size:  # Explicit edges left every value out.
        return histogram.min, [histogram.max], [0.0]
    first, last = int(occupied[0]), int(occupied[-1])
    all_counts = counts = histogram.counts[first : last + 1]
    all_limits = limits = histogram.edges[first + 1 : last + 2]
    if is_default(histogram.edges):  # Keep only the last of a run of empty buckets.
        keep = counts != 0
        keep[:-1] |= keep[1:]
        counts, limits = counts[keep], limits[keep]
    if max_bins is not None and len(counts) > max_bins:
        counts, limits = _coarsen(all_counts, all_limits, max_bins)
    return float(histogram.edges[first]), limits.tolist(), counts.astype(np.float64).tolist()


def _coarsen(counts: Array, limits: Array, max_bins: int) -> tuple[Array, Array]:
    """Merge neighbours, the same number each time, into at most `max_bins` buckets."""
    group = -(-len(counts) // max_bins)
    starts = np.arange(0, len(counts), group)
    return np.add.reduceat(counts, starts), limits[np.minimum(starts + group, len(counts)) - 1]


def raw_histogram_summary(
    tag: str, limits: object, counts: object, **statistics: object
) -> Summary:
    """A histogram that the user counted, as given."""
    right, sizes = to_reals(limits).astype(np.float64), to_reals(counts).astype(np.float64)
    if right.ndim != 1 or right.shape != sizes.shape:
        raise ValueError(
            "bucket_limits and bucket_counts must be flat and equally long, each limit the right "
            f"edge of its bucket; got {describe(right)} and {describe(sizes)}"
        )
    proto = HistogramProto(bucket_limit=right.tolist(), bucket=sizes.tolist())
    for name, value in statistics.items():
        setattr(proto, name, to_float(value))
    return Summary(value=[Summary.Value(tag=tag, histo=proto)])
