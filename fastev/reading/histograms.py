"""Stored histograms as `Histogram` values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeAlias, overload

import numpy as np

from fastev._proto.wire_pb2 import HistogramProto
from fastev.arrays import Array
from fastev.histogram import Histogram
from fastev.histogram.edges import DEFAULT

Stored: TypeAlias = "bytes | Array"
"""A `HistogramProto` from `packed`, or TensorFlow 2's rows of left edge, right edge and count."""

_LIMITS = DEFAULT.values[1:]


class Histograms(Sequence[Histogram]):
    """Each is unpacked when it is asked for: it then takes 12 kB, several times its stored size."""

    def __init__(self, stored: list[Stored]) -> None:
        self._stored = stored

    def __len__(self) -> int:
        return len(self._stored)

    @overload
    def __getitem__(self, index: int) -> Histogram: ...
    @overload
    def __getitem__(self, index: slice) -> Histograms: ...
    def __getitem__(self, index: int | slice) -> Histogram | Histograms:
        if isinstance(index, slice):
            return Histograms(self._stored[index])
        return _unpacked(self._stored[index])

    def __iter__(self) -> Iterator[Histogram]:
        return map(_unpacked, self._stored)

    def __repr__(self) -> str:
        return f"<{len(self):,} histograms>"


def packed(proto: HistogramProto) -> bytes:
    """Serialised so that it ends with its limits and its counts, which numpy can then view."""
    if len(proto.bucket) != len(proto.bucket_limit):
        raise ValueError("a histogram has more or fewer limits than counts")
    proto.DiscardUnknownFields()
    return proto.SerializeToString()


def _unpacked(stored: Stored) -> Histogram:
    with np.errstate(all="ignore"):
        return _from_proto(stored) if isinstance(stored, bytes) else _from_rows(stored)


def _from_proto(data: bytes) -> Histogram:
    proto = HistogramProto.FromString(data)
    size, low, high = len(proto.bucket), proto.min, proto.max
    opening = 1 + -(-(8 * size).bit_length() // 7) if size else 0
    counts = _whole(np.frombuffer(data, "<f8", size, len(data) - 8 * size))
    limits = np.frombuffer(data, "<f8", size, len(data) - 16 * size - opening)
    num = _count(proto.num) or _count(counts.sum())
    if not num:
        low, high = np.inf, -np.inf
    counts, edges = _on_default_edges(limits, counts, low, high) or _as_stored(limits, counts, low)
    return Histogram(counts, edges, num, low, high, proto.sum, proto.sum_squares)


def _on_default_edges(
    limits: Array, counts: Array, low: float, high: float
) -> tuple[Array, Array] | None:
    """Puts back the empty buckets that writers leave out, if each occupied one is a default one."""
    occupied = counts.nonzero()[0]
    if not occupied.size:
        return None
    rights, lefts = limits[occupied], limits[occupied - 1]
    slots = _LIMITS[:-1].searchsorted(rights)
    if not occupied[0] or lefts[0] == low:  # A first bucket may begin at the least value.
        lefts[0] = DEFAULT.values[_LIMITS[:-1].searchsorted(low, "right")]
    if slots[-1] == len(_LIMITS) - 1 and rights[-1] >= high:
        rights[-1] = np.inf
    if rights.tobytes() != _LIMITS[slots].tobytes() or (lefts != DEFAULT.values[slots]).any():
        return None
    spread = np.zeros(len(_LIMITS), counts.dtype)
    spread[slots] = counts[occupied]
    return spread, DEFAULT.values


def _as_stored(limits: Array, counts: Array, low: float) -> tuple[Array, Array]:
    if len(counts) > 1 and not counts[0]:  # It is there to give the next one a left edge.
        return counts[1:], limits.astype(np.float64)
    first = min(low, limits[0]) if len(limits) else 0.0
    return counts, np.concatenate([[first], limits])


def _from_rows(rows: Array) -> Histogram:
    """These have no sums, so each value is taken to lie in the middle of its bucket."""
    if not len(rows):
        return Histogram(np.zeros(0, np.int64), np.zeros(1))
    lefts, rights, sizes = rows.astype(np.float64).T
    counts, edges = _whole(sizes), np.append(lefts, rights[-1])
    occupied = counts.nonzero()[0]
    if not occupied.size:
        return Histogram(counts, edges)
    low, high = float(lefts[occupied[0]]), float(rights[occupied[-1]])
    middles = lefts / 2 + rights / 2
    sums = float(sizes @ middles), float(sizes @ middles**2)
    return Histogram(counts, edges, _count(sizes.sum()), low, high, *sums)


def _whole(counts: Array) -> Array:
    """As integers, unless a writer was given weights."""
    integers = counts.astype(np.int64)
    return integers if (integers == counts).all() else counts.astype(np.float64)


def _count(number: float) -> int:
    return round(number) if 0 < number < np.inf else 0
