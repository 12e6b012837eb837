"""The Histograms and Distributions dashboards.

A message lists each bucket's right limit, and readers take the previous limit as its left one. So
an empty bucket leads (tbparse insists on it), with the least value as its limit: with a lower one,
the Time Series view draws part of the first bucket outside its range and loses that mass.
"""

from __future__ import annotations

import functools
import itertools
import math
import struct
from collections.abc import Sequence

import numpy as np

from fastev._proto.wire_pb2 import HistogramProto, Summary
from fastev.format.records import (
    COUNTS_KEY,
    HISTO_KEY,
    LIMITS_KEY,
    STATISTICS_KEYS,
    TAG_KEY,
    VALUE_KEY,
    varint_field,
)
from fastev.histogram import Histogram
from fastev.histogram.edges import DEFAULT, is_default
from fastev.inputs.arrays import Array, describe, to_float, to_reals

BOUNDED = float(DEFAULT.values[-2])
"""Values of a smaller magnitude are in neither of the two unbounded buckets."""

_AT_ONCE = 64  # More would leave the cache.

_double, _five_doubles = struct.Struct("<Bd").pack, struct.Struct("<" + 5 * "Bd").pack


def histogram_summaries(
    tagged: Sequence[tuple[str, Histogram]], max_bins: int | None = None
) -> list[bytes]:
    """Each as a serialised `Summary`, with protobuf's own bytes. Each must hold a finite value."""
    usual = [
        not max_bins and one.edges is DEFAULT.values and one.min > -BOUNDED and one.max < BOUNDED
        for _, one in tagged
    ]
    together = list(itertools.compress(tagged, usual))
    parts = (together[at : at + _AT_ONCE] for at in range(0, len(together), _AT_ONCE))
    encoded = itertools.chain.from_iterable(map(_stacked, parts))
    return [
        next(encoded) if is_usual else _serialised(tag, _statistics(one), *_packed(one, max_bins))
        for (tag, one), is_usual in zip(tagged, usual, strict=True)
    ]


def _stacked(tagged: list[tuple[str, Histogram]]) -> list[bytes]:
    counts = np.concatenate([one.counts for _, one in tagged])
    statistics = np.array([_statistics(one) for _, one in tagged], np.float64)
    return row_summaries([tag for tag, _ in tagged], counts, statistics)


def _statistics(one: Histogram) -> tuple[float, ...]:
    return one.min, one.max, one.num, one.sum, one.sum_squares


def row_summaries(tags: Sequence[str], counts: Array, statistics: Array) -> list[bytes]:
    """As `histogram_summaries`, with no `Histogram` made, for values within `BOUNDED` of zero.

    Each tag has a row of counts on the default edges, and one of min, max, num, sum and squares.
    """
    joined = counts.ravel()
    occupied = joined != 0
    kept = (occupied[:-1] | occupied[1:]).nonzero()[0]  # Each occupied bucket, and the one before.
    sizes = joined.take(kept).astype("<f8").tobytes()
    offsets = np.arange(0, joined.size + 1, len(DEFAULT))
    bounds = kept.searchsorted(offsets)
    starts = bounds[:-1]
    kept -= offsets[:-1].repeat(bounds[1:] - starts)
    right = DEFAULT.values[1:].take(kept)
    lows, lefts = statistics[:, 0], right[starts]
    right[starts] = np.where(lows > lefts, lows, lefts)
    limits = right.astype("<f8", copy=False).tobytes()
    spans = itertools.pairwise((8 * bounds).tolist())
    return [
        _serialised(tag, numbers, limits[start:end], sizes[start:end])
        for tag, numbers, (start, end) in zip(tags, statistics.tolist(), spans, strict=True)
    ]


def _serialised(tag: str, statistics: Sequence[float], limits: bytes, counts: bytes) -> bytes:
    low, high, num, total, squares = statistics
    if low and high and total and squares:
        a, b, c, d, e = STATISTICS_KEYS
        head = _five_doubles(a, low, b, high, c, num, d, total, e, squares)
    else:  # protobuf leaves out 0.0, but not -0.0.
        fields = zip(STATISTICS_KEYS, statistics, strict=True)
        head = b"".join([_double(key, x) for key, x in fields if x or math.copysign(1, x) < 0])
    name = tag.encode()
    start, before_head, before_limits, before_counts = _openings(len(name), len(head), len(limits))
    return b"".join((start, name, before_head, head, before_limits, limits, before_counts, counts))


@functools.lru_cache(maxsize=1 << 13)
def _openings(name: int, head: int, limits: int) -> tuple[bytes, bytes, bytes, bytes]:
    """The keys and lengths that go before each part, given the parts' sizes."""
    before_limits = varint_field(LIMITS_KEY, limits)
    histo = head + 2 * (len(before_limits) + limits)
    before_name = varint_field(TAG_KEY, name) if name else b""
    before_head = varint_field(HISTO_KEY, histo)
    start = varint_field(VALUE_KEY, len(before_name) + name + len(before_head) + histo)
    return start + before_name, before_head, before_limits, varint_field(COUNTS_KEY, limits)


def _packed(histogram: Histogram, max_bins: int | None) -> tuple[bytes, bytes]:
    limits, counts = _buckets(histogram, max_bins)
    return limits.astype("<f8", copy=False).tobytes(), counts.astype("<f8", copy=False).tobytes()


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
    # One outlier can make a rule ask for a million buckets. Of a run of empty ones, keep the last.
    if len(histogram.counts) > len(DEFAULT) or is_default(histogram.edges):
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
