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
from collections.abc import Iterator, Sequence

import numpy as np

from fastev._proto.wire_pb2 import HistogramProto, Summary
from fastev.arrays import Array, describe, to_float, to_reals
from fastev.format.records import varint_field
from fastev.histogram import Histogram
from fastev.histogram.edges import DEFAULT, is_default

# The bytes that open `Summary.value`, its `tag` and `histo`, and the fields of a `HistogramProto`.
_VALUE_KEY, _TAG_KEY, _HISTO_KEY, _LIMITS_KEY, _COUNTS_KEY = 0x0A, 0x0A, 0x2A, 0x32, 0x3A
_STATISTICS_KEYS = (0x09, 0x11, 0x19, 0x21, 0x29)
_TOGETHER = range(4, 129)  # Fewer would not repay the fixed cost, and more would leave the cache.

_opening = functools.lru_cache(maxsize=1 << 13)(varint_field)
_double, _five_doubles = struct.Struct("<Bd").pack, struct.Struct("<" + 5 * "Bd").pack


def histogram_summaries(
    tagged: Sequence[tuple[str, Histogram]], max_bins: int | None = None
) -> list[bytes]:
    """Each as a serialised `Summary`, with protobuf's own bytes. Each must hold a finite value."""
    edges = None if max_bins else DEFAULT.values
    usual = [histogram for _, histogram in tagged if histogram.edges is edges]
    if len(usual) < _TOGETHER.start:
        edges = None
    parts = (usual[at : at + _TOGETHER[-1]] for at in range(0, len(usual), _TOGETHER[-1]))
    packed = itertools.chain.from_iterable(map(_default_buckets, parts))
    return [
        _serialised(tag, one, *(next(packed) if one.edges is edges else _packed(one, max_bins)))
        for tag, one in tagged
    ]


def _serialised(tag: str, one: Histogram, limits: bytes, counts: bytes) -> bytes:
    if one.min and one.max and one.sum and one.sum_squares:
        a, b, c, d, e = _STATISTICS_KEYS
        head = _five_doubles(a, one.min, b, one.max, c, one.num, d, one.sum, e, one.sum_squares)
    else:  # protobuf leaves out 0.0, but not -0.0.
        numbers = (one.min, one.max, one.num, one.sum, one.sum_squares)
        fields = zip(_STATISTICS_KEYS, numbers, strict=True)
        head = b"".join([_double(key, x) for key, x in fields if x or math.copysign(1, x) < 0])
    name, size = tag.encode(), len(limits)
    before_limits, before_counts = _opening(_LIMITS_KEY, size), _opening(_COUNTS_KEY, size)
    length = len(head) + 2 * (len(before_limits) + size)
    start = _opening(_TAG_KEY, len(name)) + name if name else b""
    start += _opening(_HISTO_KEY, length)
    whole = _opening(_VALUE_KEY, len(start) + length)
    return b"".join((whole, start, head, before_limits, limits, before_counts, counts))


def _default_buckets(histograms: list[Histogram]) -> Iterator[tuple[bytes, bytes]]:
    """As `_packed`, for many at once: each occupied bucket, and an empty one before each run."""
    joined = np.concatenate([histogram.counts for histogram in histograms])
    found = np.flatnonzero(joined != 0)
    firsts = found.searchsorted(np.arange(0, joined.size + 1, len(DEFAULT)))
    begins_run = np.ones(len(found), np.intp)
    np.not_equal(found[1:] - 1, found[:-1], out=begins_run[1:])
    begins_run[firsts[:-1]] = 1
    places = np.arange(len(found)) + begins_run.cumsum()
    limits, counts = np.zeros((2, places[-1] + 1), "<f8")
    buckets = found % len(DEFAULT)
    limits[places - 1] = DEFAULT.values[buckets]  # A bucket's left edge ends the one before it.
    limits[places] = DEFAULT.values[buckets + 1]
    counts[places] = joined[found]
    starts, lasts = places[firsts[:-1]] - 1, places[firsts[1:] - 1]
    lows, highs = np.array([(histogram.min, histogram.max) for histogram in histograms]).T
    limits[starts] = np.where(lows > limits[starts], lows, limits[starts])
    limits[lasts] = np.where(limits[lasts] == np.inf, highs, limits[lasts])
    all_limits, all_counts = limits.tobytes(), counts.tobytes()
    for start, end in itertools.pairwise([*(8 * starts).tolist(), len(all_limits)]):
        yield all_limits[start:end], all_counts[start:end]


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
