"""Encoded events that wait for storage.

The encoding thread adds them under rising numbers, and the storing thread takes them in that order.
While a write hangs only the encoding thread can make room, so both remove items. An item belongs to
the one whose `pop` returns it.
"""

from __future__ import annotations

import collections
import time

from fastev.pipeline.outgoing import (
    Barrier,
    Files,
    Outgoing,
    Records,
    drop_order,
    events_in,
    size_of,
)


class Outbox:
    def __init__(self, batch_limit: int, linger: float) -> None:
        self._batch_limit = batch_limit
        self._linger = linger
        self._waiting: dict[int, tuple[Outgoing, int, float]] = {}  # With its size and its time.

        # The encoding thread's.
        self._added = 0
        self._sent = 0  # The storing thread takes only places below this.
        self.last_barrier = -1
        self._bytes_in = 0  # Less what was dropped.
        self.dropped = 0

        # The storing thread's.
        self._next = 0
        self._bytes_out = 0
        self.reported = 0  # How many of the dropped events the user has been told of.
        self.batch: collections.deque[Records | Files] = collections.deque()
        self.barriers: list[Barrier] = []  # Those that wait for `batch`.
        self._batch_bytes = 0

    def nbytes(self) -> int:
        """Read in this order, it is never negative, and 0 only if nothing was left."""
        return -self._bytes_out + self._bytes_in

    def losses(self) -> str:
        """What has not been written, in words."""
        items = [*self.batch.copy(), *(item for item, _, _ in self._waiting.copy().values())]
        unreported = -self.reported + self.dropped
        dropped = f" and {unreported:,} were dropped" if unreported else ""
        return f"{sum(map(events_in, items)):,} events are not written yet{dropped}"

    # The encoding thread.

    def add(self, item: Outgoing) -> None:
        size, place = size_of(item), self._added
        self._bytes_in += size
        self._waiting[place] = item, size, time.monotonic()
        self._added = place + 1
        if isinstance(item, Barrier):
            self._sent = self._added
            item.place = self.last_barrier = place

    def unsent(self) -> int:
        return self._added - self._sent

    def send(self) -> None:
        """Let the storing thread have what was added. Item by item, it would write each alone."""
        self._sent = self._added

    def drop(self, excess: int) -> None:
        """Forget this many bytes of events."""
        waiting = self._waiting.copy()
        for place in sorted(waiting, key=lambda place: drop_order(waiting[place][0])):
            if excess <= 0:
                break
            item, size, _ = waiting[place]
            if events_in(item) and self._waiting.pop(place, None) is not None:
                excess -= size
                self.dropped += events_in(item)
                self._bytes_in -= size

    # The storing thread.

    def due_in(self) -> float | None:
        """The seconds until the next batch should be taken, or None if nothing waits."""
        while self._next < self._sent:
            if oldest := self._waiting.get(self._next):
                if self.last_barrier >= self._next or self.nbytes() >= self._batch_limit:
                    return 0.0
                return max(oldest[2] + self._linger - time.monotonic(), 0.0)
            self._next += 1
        return None

    def take_batch(self) -> None:
        """Fill `batch` and `barriers`, with each run's records joined into one write."""
        runs: dict[str, list[Records]] = {}
        files, total = [], 0
        while self._next < self._sent and total < self._batch_limit:
            found = self._waiting.pop(self._next, None)
            self._next += 1
            if found is None:
                continue
            item, size, _ = found
            total += size
            if isinstance(item, Records):
                runs.setdefault(item.run, []).append(item)
            elif isinstance(item, Files):
                files.append(item)
            else:
                self.barriers.append(item)
                if item.closing:
                    break
        for run, parts in runs.items():
            data = b"".join([part.data for part in parts])
            self.batch.append(Records(run, data, sum([part.events for part in parts])))
        self.batch.extend(files)
        # A huge batch that is stuck cannot be dropped, and must not make us drop all the rest.
        self._batch_bytes = min(total, self._batch_limit)
        self._bytes_out += total - self._batch_bytes

    def finish_batch(self) -> None:
        barriers, self.barriers = self.barriers, []
        self._bytes_out, self._batch_bytes = self._bytes_out + self._batch_bytes, 0
        for barrier in barriers:
            barrier.passed.release()
