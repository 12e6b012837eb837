"""What the encoding thread hands to the storing one."""

from __future__ import annotations

import threading
from typing import NamedTuple

from fastev.pipeline.store import Asset

_OVERHEAD_BYTES = 300


class Records(NamedTuple):
    run: str
    data: bytes
    events: int = 1
    scalars: bool = False
    large: bool = False  # Written alone. The outbox decides that.


class Files(NamedTuple):
    """One event's assets. One may name another, so they are kept or dropped together."""

    tag: str
    assets: list[Asset]


class Barrier:
    """Is released once all that was logged before it is stored or set aside.

    In an outage it brings a retry. What is set aside is tried again only for one that insists.
    """

    def __init__(self, closing: bool, insists: bool = False) -> None:
        self.closing = closing
        self.insists = closing or insists
        self.place: int | None = None  # In the outbox, once it has got there.
        self.passed = threading.Lock()
        self.passed.acquire()


Outgoing = Records | Files | Barrier


def size_of(item: Outgoing) -> int:
    """Never 0, so an outbox that counts no bytes is empty."""
    if isinstance(item, Records):
        return len(item.data) + _OVERHEAD_BYTES
    if isinstance(item, Files):
        return sum(len(asset.data) + _OVERHEAD_BYTES for asset in item.assets)
    return _OVERHEAD_BYTES


def events_in(item: Outgoing) -> int:
    return item.events if isinstance(item, Records) else int(isinstance(item, Files))


def drop_order(item: Outgoing) -> tuple[bool, int]:
    """Sorts the largest first and scalars last."""
    scalars = isinstance(item, Records) and item.scalars
    return scalars, 0 if scalars else -size_of(item)
