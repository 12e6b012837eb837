"""Recycled memory for snapshots. A copy into fresh pages costs several times one into used ones."""

from __future__ import annotations

import contextlib
import operator
import time
import weakref

import numpy as np

from fastev.inputs.arrays import Array

_IDLE_SECONDS = 5.0
_HUGE_PAGE = 1 << 21


class Buffer:
    """Bytes that count against their pool for as long as this object lives."""

    __slots__ = ("__weakref__", "data", "idle_since")
    data: Array
    idle_since: float


class BufferPool:
    """Keeps no counter: its size is that of the buffers that are alive.

    A dead buffer is struck off by a built-in method, which Ctrl-C cannot cut short.
    """

    def __init__(self) -> None:
        self._live: dict[int, set[weakref.ref[Buffer]]] = {}  # By footprint.
        self._idle: dict[int, list[Buffer]] = {}  # By size.

    def nbytes(self) -> int:
        """Lent and idle."""
        if not self._live:
            return 0
        live = self._live.copy()
        return sum(map(operator.mul, live, map(len, live.values())))

    def take(self, nbytes: int, limit: int) -> Buffer | None:
        """A buffer of at least `nbytes`, or None if the pool would have to grow past `limit`."""
        grain = 1 << max(nbytes.bit_length() - 4, 0)
        size = -(-nbytes // grain) * grain
        try:
            return self._idle[size].pop()
        except (KeyError, IndexError):
            return self._allocate(size, limit)

    def _allocate(self, size: int, limit: int) -> Buffer | None:
        # numpy asks for huge pages, which are far quicker to fill, but only aligned spans get them.
        footprint = size + _HUGE_PAGE if size >= _HUGE_PAGE else size
        if footprint > limit:
            return None
        # It counts before the check, so two threads cannot both take the last room.
        buffer, alike = Buffer(), self._live.setdefault(footprint, set())
        alike.add(weakref.ref(buffer, alike.discard))
        if self.nbytes() > limit:
            self.clear()
            if self.nbytes() > limit:
                return None
        try:
            memory = np.empty(footprint, np.uint8)
        except MemoryError:
            return None
        start = -memory.ctypes.data % _HUGE_PAGE if footprint > size else 0
        buffer.data = memory[start : start + size]
        return buffer

    def give(self, buffer: Buffer) -> None:
        buffer.idle_since = time.monotonic()
        self._idle.setdefault(buffer.data.size, []).append(buffer)

    def trim(self) -> None:
        """Free the buffers that have not been used for some seconds."""
        deadline = time.monotonic() - _IDLE_SECONDS
        for stack in self._idle.copy().values():
            with contextlib.suppress(IndexError):
                while stack[0].idle_since < deadline:
                    del stack[0]

    def clear(self) -> None:
        """Free the buffers that are not lent."""
        self._idle.clear()
