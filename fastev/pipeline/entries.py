"""What the encoding thread hands to the storing one."""

from __future__ import annotations

import threading
from typing import NamedTuple

from fastev.pipeline.store import Asset

_OVERHEAD_BYTES = 200


class Records(NamedTuple):
    run: str
    data: bytes
    events: int = 1
    scalars: bool = False


class Files(NamedTuple):
    """One event's assets. One may name another, so they are kept or dropped together."""

    tag: str
    assets: list[Asset]


class Barrier:
    """Is released once all that was logged before it is stored."""

    def __init__(self, closing: bool) -> None:
        self.closing = closing
        self.encoded = False  # Whether all before it has reached the outbox.
        self.passed = threading.Lock()
        self.passed.acquire()


Entry = Records | Files | Barrier


def size_of(entry: Entry) -> int:
    if isinstance(entry, Records):
        return len(entry.data) + _OVERHEAD_BYTES
    if isinstance(entry, Files):
        return sum(len(asset.data) + _OVERHEAD_BYTES for asset in entry.assets)
    return 0


def events_in(entry: Entry) -> int:
    return entry.events if isinstance(entry, Records) else int(isinstance(entry, Files))


def drop_order(entry: Entry) -> tuple[bool, int]:
    """Sorts the largest first and scalars last."""
    scalars = isinstance(entry, Records) and entry.scalars
    return scalars, 0 if scalars else -size_of(entry)
