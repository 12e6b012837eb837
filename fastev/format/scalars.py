"""Scalars as records, with no message built: only the time, the step and the value differ.

A few are encoded one by one. Many are encoded a column at a time, to the same bytes, which leaves
no Python code to run for each.
"""

from __future__ import annotations

import collections
import itertools
import math
import operator
import struct
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from fastev._proto.wire_pb2 import Event, Summary
from fastev.format.records import (
    STEP_KEY,
    TIME_KEY,
    crc32c,
    length_field,
    masked,
    record,
    stamp_fields,
)

Series: TypeAlias = tuple[str, bytes]
"""A scalar tag in a run: the run, and the bytes of its events between the step and the value."""

Scalar: TypeAlias = tuple[Series, float, int, float]
"""A series, a value, a step and a wall time. A plain tuple is the cheapest thing to queue."""

_COLUMNS_FROM = 48
_float32 = struct.Struct("<f").pack
_first, _second = operator.itemgetter(0), operator.itemgetter(1)


def series(run: str, tag: str) -> Series:
    event = Event(summary=Summary(value=[Summary.Value(tag=tag, simple_value=0.0)]))
    return run, event.SerializeToString()[:-4]


def records_by_run(scalars: list[Scalar]) -> Iterator[tuple[str, bytes, int]]:
    """Each run, its records, and their number."""
    runs = {scalars[0][0][0]: scalars}
    if len(set(map(_first, map(_first, scalars)))) > 1:
        runs = collections.defaultdict(list)
        for scalar in scalars:
            runs[scalar[0][0]].append(scalar)
    for run, part in runs.items():
        data = _by_columns(part) if len(part) >= _COLUMNS_FROM else b"".join(map(_one, part))
        yield run, data, len(part)


def _one(scalar: Scalar) -> bytes:
    (_, middle), value, step, wall_time = scalar
    try:
        packed = _float32(value)
    except OverflowError:
        packed = _float32(math.copysign(math.inf, value))
    return record(stamp_fields(step, wall_time) + middle + packed)


def _by_columns(scalars: list[Scalar]) -> bytes:
    count = len(scalars)
    flat: list[Any] = list(itertools.chain.from_iterable(scalars))
    times = np.empty(count, [("key", "u1"), ("seconds", "<f8")])
    times["key"], times["seconds"] = TIME_KEY, np.fromiter(flat[3::4], np.float64, count)
    with np.errstate(all="ignore"):
        values = np.fromiter(flat[1::4], np.float64, count).astype("<f4")
    steps = _step_fields(np.fromiter(flat[2::4], np.int64, count))
    fields = zip(_rows(times), steps, map(_second, flat[::4]), _rows(values), strict=True)
    payloads = list(map(b"".join, fields))
    lengths = list(map(len, payloads))
    length_fields = {length: length_field(length) for length in set(lengths)}
    parts = [b""] * (3 * count)
    parts[0::3] = map(length_fields.__getitem__, lengths)
    parts[1::3] = payloads
    parts[2::3] = _rows(masked(np.fromiter(map(crc32c(), payloads), np.int64, count)).astype("<u4"))
    return b"".join(parts)


def _rows(array: np.ndarray[Any, Any]) -> list[bytes]:
    return list(array.view(f"V{array.itemsize}").tolist())


def _step_fields(steps: np.ndarray[Any, Any]) -> list[bytes]:
    """A varint never ends in a zero byte, so numpy's zero-padded strings cut each to its length."""
    rest = steps.view(np.uint64)
    digits = -(-int(rest.max()).bit_length() // 7)
    fields = np.empty((len(steps), 1 + digits), np.uint8)
    fields[:, 0] = (rest != 0) * STEP_KEY
    for place in range(1, 1 + digits):
        digit, rest = rest.astype(np.uint8) & 0x7F, rest >> np.uint64(7)
        fields[:, place] = digit | (rest != 0) * 0x80
    return list(fields.view(f"S{1 + digits}").ravel().tolist())
