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

_LIMITS_KEY, _COUNTS_KEY = 0x32, 0x3A  # The bytes that open `bucket_limit` and `bucket`.


def histogram_summary(tag: str, histogram: Histogram, max_bins: int | None = None) -> Summary:
    """`histogram` must hold a finite value."""
    summary = Summary()
    proto = summary.value.add(tag=tag).histo
    limits, counts = _buckets(histogram, max_bins)
    proto.min, proto.max, proto.num = histogram.min, histogram.max, histogram.num
    proto.sum, proto.sum_squares = histogram.sum, histogram.sum_squares
    # Parsing the arrays is several times quicker than adding their numbers one by one.
    proto.MergeFromString(_doubles(_LIMITS_KEY, limits) + _doubles(_COUNTS_KEY, counts))
    return summary


def _doubles(key: int, values: Array) -> bytes:
    """A packed repeated field. Its length may be padded, since it is only parsed, not stored."""
    size = 8 * len(values)
    length = (size & 0x7F | 0x80, size >> 7 & 0x7F | 0x80, size >> 14 & 0x7F | 0x80, size >> 21)
    return bytes((key, *length)) + values.astype("<f8", copy=False).tobytes()


def _buckets(histogram: Histogram, max_bins: int | None) -> tuple[Array, Array]:
    """The limits and counts of the leading bucket, then from the first occupied one to the last."""
    occupied = histogram.counts != 0
    found = occupied.nonzero()[0]
    if not found.size:  # Explicit edges left every value out.
        return np.array([histogram.min, histogram.max]), np.zeros(2)
    first, end = int(found[0]), int(found[-1]) + 1
    all_limits = limits = histogram.edges[first : end + 1].copy()
    all_counts = counts = np.zeros(len(limits))
    counts[1:] = histogram.counts[first:end]
    limits[0] = max(limits[0], histogram.min)
    if limits[-1] == np.inf:
        limits[-1] = histogram.max
    if is_default(histogram.edges):  # Keep only the last of a run of empty buckets.
        keep = counts != 0
        keep[:-1] |= occupied[first:end]
        limits, counts = limits[keep], counts[keep]
    if max_bins is not None and len(counts) - 1 > max_bins:
        return _coarsen(all_limits, all_counts, max_bins)
    return limits, counts


def _coarsen(limits: Array, counts: Array, max_bins: int) -> tuple[Array, Array]:
    """Merge neighbours, the same number each time, into `max_bins` or fewer after the first."""
    group = -(-(len(counts) - 1) // max_bins)
    starts = np.append(0, np.arange(1, len(counts), group))
    return limits[np.append(starts[1:], len(counts)) - 1], np.add.reduceat(counts, starts)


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
