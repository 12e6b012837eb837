"""Scalars as records, with no message built: only the time, the step and the value differ.

A few are encoded one by one. Many are laid out as blank records and filled in a column at a time,
to the same bytes, which leaves no Python code to run for each. That includes their checksums: a CRC
is that of as many zeros, XOR a term for each byte that depends only on how many bytes follow it.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
import operator
import struct
from collections.abc import Iterable, Iterator, Sequence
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
from fastev.inputs.arrays import Array

Series: TypeAlias = tuple[str, bytes]
"""A scalar tag in a run: the run, and the blank of its records from after the step to their end.

In a blank the value is zero, and in the checksum's place is the XOR of the other bytes' terms.
"""

Scalar: TypeAlias = tuple[Series, float, int, float]
"""A series, a value, a step and a wall time. A plain tuple is the cheapest thing to queue."""

_COLUMNS_FROM = 80
_LONGEST = 256  # Of the payloads that are filled in by columns.
_HEADER, _TIME_FIELD, _LONGEST_STEP_FIELD = 12, 9, 11
_ZEROS = np.array(
    [bytes(_HEADER + _TIME_FIELD + n) for n in range(_LONGEST_STEP_FIELD + 1)], object
)
_float32 = struct.Struct("<f").pack
_first, _second = operator.itemgetter(0), operator.itemgetter(1)


def series(run: str, tag: str) -> Series:
    event = Event(summary=Summary(value=[Summary.Value(tag=tag, simple_value=0.0)]))
    blank = event.SerializeToString()
    return run, blank + (crc32c()(blank) ^ crc32c()(bytes(len(blank)))).to_bytes(4, "little")


def records_by_run(scalars: list[Scalar]) -> Iterator[tuple[str, bytes, int]]:
    """Each run, its records, and their number."""
    runs = {scalars[0][0][0]: scalars}
    if len(set(map(_first, map(_first, scalars)))) > 1:
        runs = collections.defaultdict(list)
        for scalar in scalars:
            runs[scalar[0][0]].append(scalar)
        scalars = _joined(runs.values())
    if len(scalars) >= _COLUMNS_FROM and (filled := _by_columns(scalars)):
        records, ends = filled
        start = done = 0
        for run, part in runs.items():
            done += len(part)
            yield run, bytes(records[start : (start := ends[done - 1])]), len(part)
    else:
        for run, part in runs.items():
            yield run, b"".join(map(_one, part)), len(part)


def _joined(parts: Iterable[Sequence[Any]]) -> list[Any]:
    return functools.reduce(operator.iconcat, parts, [])


def _column(code: str, numbers: list[Any]) -> Array:
    """`struct` converts numbers in half the time that numpy takes."""
    return np.frombuffer(struct.pack(f"<{len(numbers)}{code}", *numbers), f"<{code}")


def _one(scalar: Scalar) -> bytes:
    (_, blank), value, step, wall_time = scalar
    try:
        packed = _float32(value)
    except OverflowError:
        packed = _float32(math.copysign(math.inf, value))
    return record(stamp_fields(step, wall_time) + blank[:-8] + packed)


def _by_columns(scalars: list[Scalar]) -> tuple[memoryview, Array] | None:
    """The records and where each ends, or None if a tag is too long for the tables."""
    count = len(scalars)
    flat = _joined(scalars)
    blanks = list(map(_second, flat[::4]))
    steps = _step_fields(_column("q", flat[2::4]))
    step_sizes = np.count_nonzero(steps, 0)  # No byte of the field is zero.
    lengths = np.fromiter(map(len, blanks), np.intp, count) + step_sizes + (_TIME_FIELD - 4)
    if lengths.max() >= _LONGEST:
        return None
    times = _column("d", flat[3::4])
    with np.errstate(all="ignore"):
        values = _column("d", flat[1::4]).astype("<f4")
    parts = blanks * 2
    parts[0::2], parts[1::2] = _ZEROS.take(step_sizes).tolist(), blanks
    records = bytearray().join(parts)

    def every(dtype: str) -> Array:
        """The item that starts at each byte."""
        items = len(records) - np.dtype(dtype).itemsize + 1
        return np.ndarray(items, dtype, records, strides=(1,))

    openings, of_zeros, terms = _tables()
    ends = (lengths + (_HEADER + 4)).cumsum() - 4
    starts, words = ends - lengths, every("<u4")
    every(f"V{_HEADER + 1}")[starts - _HEADER] = openings.take(lengths)
    every("<f8")[starts + 1], every("<f4")[ends - 4] = times, values
    crcs = words[ends] ^ of_zeros.take(lengths)
    after = (lengths - 2) << 8
    for place, column in enumerate([*times.view("u1").reshape(count, 8).T, *steps]):
        crcs ^= terms.take(after - (place << 8) + column, mode="wrap")
    for place, column in enumerate(values.view("u1").reshape(count, 4).T):
        crcs ^= terms[3 - place].take(column)
    for place, column in enumerate(steps):
        every("u1")[starts + (_TIME_FIELD + place)] |= column
    words[ends] = masked(crcs)
    return memoryview(records), ends + 4


def _step_fields(steps: Array) -> Array:
    """A row for each byte of the longest field. The others are padded with zeros."""
    rest = steps.astype(np.uint64)
    digits = -(-int(rest.max()).bit_length() // 7)
    fields = np.empty((1 + digits, len(steps)), np.uint8)
    fields[0] = (rest != 0) * STEP_KEY
    for place in range(1, 1 + digits):
        digit, rest = rest.astype(np.uint8) & 0x7F, rest >> np.uint64(7)
        fields[place] = digit | (rest != 0).view(np.uint8) << 7
    return fields


@functools.cache
def _tables() -> tuple[Array, Array, Array]:
    """By a payload's length, its record up to the time and the CRC of `TIME_KEY` and zeros. Then
    the term of each byte, by how many follow it."""
    crc, key = crc32c(), bytes([TIME_KEY])
    openings = b"".join([length_field(length) + key for length in range(_LONGEST)])
    of_zeros = np.array([crc(key.ljust(length, b"\0")) for length in range(_LONGEST)], np.uint32)
    terms = np.empty((_LONGEST, 256), np.uint32)
    terms[0] = [crc(bytes([byte])) ^ crc(b"\0") for byte in range(256)]
    for before, row in itertools.pairwise(terms):
        row[:] = terms[0].take(before & 0xFF) ^ (before >> 8)
    return np.frombuffer(openings, f"V{_HEADER + 1}"), of_zeros, terms
