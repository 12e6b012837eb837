"""Recycled memory for snapshots. A copy into fresh pages costs several times one into used ones."""

from __future__ import annotations

import time

import numpy as np

IDLE_SECONDS = 5.0
_HUGE_PAGE = 1 << 21


def _footprint(size: int) -> int:
    """numpy asks for huge pages, which are far quicker to fill, but only aligned spans get them."""
    return size + _HUGE_PAGE if size >= _HUGE_PAGE else size


class Buffer:
    """Bytes that count against their pool for as long as this object lives."""

    __slots__ = ("data", "idle_since", "pool")

    def __init__(self, pool: BufferPool, size: int) -> None:
        memory = np.empty(_footprint(size), np.uint8)
        start = -memory.ctypes.data % _HUGE_PAGE if memory.size > size else 0
        self.data = memory[start : start + size]
        self.idle_since = 0.0
        self.pool = pool
        pool.nbytes += memory.size

    def __del__(self) -> None:
        if hasattr(self, "pool"):
            self.pool.nbytes -= _footprint(self.data.size)


class BufferPool:
    """Any thread may use it without a lock: each change is one atomic list or dict operation."""

    def __init__(self) -> None:
        self.nbytes = 0  # Lent and idle.
        self._idle: dict[int, list[Buffer]] = {}

    def take(self, nbytes: int, limit: int) -> Buffer | None:
        """A buffer of at least `nbytes`, or None if the pool would have to grow past `limit`."""
        grain = 1 << max(nbytes.bit_length() - 4, 0)
        size = -(-nbytes // grain) * grain
        try:
            return self._idle[size].pop()
        except (KeyError, IndexError):
            pass
        needed = _footprint(size)
        if needed <= limit < self.nbytes + needed:
            self.clear()
        try:
            return Buffer(self, size) if self.nbytes + needed <= limit else None
        except MemoryError:
            return None

    def give(self, buffer: Buffer) -> None:
        buffer.idle_since = time.monotonic()
        self._idle.setdefault(buffer.data.size, []).append(buffer)

    def trim(self) -> None:
        """Free the buffers that have not been used for `IDLE_SECONDS`."""
        deadline = time.monotonic() - IDLE_SECONDS
        for stack in list(self._idle.values()):
            try:
                while stack[0].idle_since < deadline:
                    del stack[0]
            except IndexError:
                continue

    def clear(self) -> None:
        self._idle = {}
