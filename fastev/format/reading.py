"""Taking records apart again."""

from __future__ import annotations

from collections.abc import Iterator

from fastev._proto.wire_pb2 import Event

_HEAD, _TAIL = 12, 4


def events_in(data: bytes) -> Iterator[Event]:
    """Those of the whole records at the start of a file. Checksums are not checked."""
    at = 0
    while (end := at + _HEAD + int.from_bytes(data[at : at + 8], "little")) + _TAIL <= len(data):
        yield Event.FromString(data[at + _HEAD : end])
        at = end + _TAIL
