"""Events as the records of an event file.

A record is the payload's length (8 bytes), the masked CRC32C of that length, the payload, and the
masked CRC32C of the payload. The payload is a serialised `Event`.
"""

from __future__ import annotations

import math
import struct
import time
from collections.abc import Iterable
from typing import TypeAlias

from crc32c import crc32c

from fastev._proto.wire_pb2 import Event, SessionLog, SourceMetadata, Summary

MAX_EVENT_BYTES = 2**31 - 1024
"""Protobuf parses no message of 2 GiB or more."""

Series: TypeAlias = tuple[str, bytes]
"""A scalar tag in a run: the run, and the bytes of its events between the step and the value."""

Scalar: TypeAlias = tuple[Series, float, int, float]
"""A series, a value, a step and a wall time. A plain tuple is the cheapest thing to queue."""

_u32, _u64 = struct.Struct("<I").pack, struct.Struct("<Q").pack
_float = struct.Struct("<f").pack
_time_field = struct.Struct("<Bd").pack


def _checksum(data: bytes) -> bytes:
    crc = crc32c(data)
    return _u32((((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def _varint(number: int) -> bytes:
    number &= 0xFFFFFFFFFFFFFFFF
    digits = bytearray()
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)


def record(payload: bytes) -> bytes:
    length = _u64(len(payload))
    return b"".join((length, _checksum(length), payload, _checksum(payload)))


def _stamp(step: int, wall_time: float) -> bytes:
    return b"%b\x10%b" % (_time_field(0x09, wall_time), _varint(step))


def message_record(message: Summary | Event, step: int, wall_time: float) -> bytes:
    """The record of a summary or an event, at this step and time unless the event has its own."""
    body = message.SerializeToString()
    if len(body) > MAX_EVENT_BYTES:
        raise ValueError(f"its {len(body):,} bytes are past protobuf's limit of 2 GiB")
    field = b"\x2a" + _varint(len(body)) if isinstance(message, Summary) else b""
    return record(b"".join((_stamp(step, wall_time), field, body)))


def series(run: str, tag: str) -> Series:
    event = Event(summary=Summary(value=[Summary.Value(tag=tag, simple_value=0.0)]))
    return run, event.SerializeToString()[:-4]


def scalar_records(scalars: Iterable[Scalar]) -> bytes:
    """The records of scalars, with no message built: only the stamp and the value differ."""
    records = []
    for (_, middle), value, step, wall_time in scalars:
        try:
            packed = _float(value)
        except OverflowError:
            packed = _float(math.copysign(math.inf, value))
        records.append(record(_stamp(step, wall_time) + middle + packed))
    return b"".join(records)


def file_header() -> bytes:
    """The first record of every file."""
    event = Event(file_version="brain.Event:2", source_metadata=SourceMetadata(writer="fastev"))
    return message_record(event, 0, time.time())


def purge_records(step: int) -> bytes:
    """Make readers forget `step` and later ones. The Python loader ignores the first START."""
    start = Event(session_log=SessionLog(status=SessionLog.START))
    return message_record(start, step, time.time()) * 2
