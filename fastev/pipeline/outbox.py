"""Encoded events that wait for storage.

The encoding thread adds them under rising numbers, and the storing thread takes them in that order.
While a write hangs only the encoding thread can make room, so both remove items. An item belongs to
the one whose `pop` returns it.

Records go ahead of files, which may take seconds. Files and barriers keep their order in a slow
lane, so a barrier still follows all that came before it.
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
    def __init__(self, batch_limit: int, large_bytes: int, linger: float) -> None:
        self._batch_limit = batch_limit
        self._large_bytes = large_bytes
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
        self.batch: collections.deque[Records] = collections.deque()
        self._batch_bytes = 0
        self.slow_lane: collections.deque[int] = collections.deque()  # Places in `_waiting`.
        self.files: list[Files] = []  # Those that are being written.
        self._files_bytes = 0

    def nbytes(self) -> int:
        """Read in this order, it is never negative, and 0 only if nothing was left."""
        return -self._bytes_out + self._bytes_in

    def losses(self, more: int) -> str:
        """What has not been written, in words, with `more` events that have left the outbox."""
        waiting = [item for item, _, _ in self._waiting.copy().values()]
        events = more + sum(map(events_in, [*self.batch.copy(), *self.files.copy(), *waiting]))
        unreported = -self.reported + self.dropped
        dropped = f" and {unreported:,} were dropped" if unreported else ""
        return f"{events:,} events are not written yet{dropped}"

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
        """Forget this many bytes of events, less those of a huge file that is under way."""
        excess -= max(self._files_bytes - self._batch_limit, 0)
        waiting = self._waiting.copy() if excess > 0 else {}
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
                full = self.nbytes() - self._files_bytes >= self._batch_limit
                if full or self.last_barrier >= self._next:
                    return 0.0
                return max(oldest[2] + self._linger - time.monotonic(), 0.0)
            self._next += 1
        return None

    def take_batch(self) -> None:
        """Fill `batch`, with each run's small records joined. All else joins the slow lane."""
        writes: list[list[Records]] = []
        joining: dict[str, list[Records]] = {}
        total = 0
        while self._next < self._sent and total < self._batch_limit:
            place, self._next = self._next, self._next + 1
            found = self._waiting.get(place)
            if found and not isinstance(found[0], Records):
                self.slow_lane.append(place)
                if isinstance(found[0], Barrier) and found[0].closing:
                    break
            elif (found := self._waiting.pop(place, None)) and isinstance(found[0], Records):
                item = found[0]
                total += found[1]
                if len(item.data) >= self._large_bytes and not item.scalars:
                    writes.append([item._replace(large=True)])
                    joining.pop(item.run, None)
                elif item.run in joining:
                    joining[item.run].append(item)
                else:
                    joining[item.run] = [item]
                    writes.append(joining[item.run])
        self.batch.extend(map(_joined, writes))
        # A huge batch that is stuck cannot be dropped, and must not make us drop all the rest.
        self._batch_bytes = min(total, self._batch_limit)
        self._bytes_out += total - self._batch_bytes

    def finish_batch(self) -> None:
        self._bytes_out, self._batch_bytes = self._bytes_out + self._batch_bytes, 0

    def next_barrier(self) -> Barrier | None:
        """The first item of the slow lane, if that is a barrier."""
        found = self._waiting.get(self.slow_lane[0]) if self.slow_lane else None
        return found[0] if found and isinstance(found[0], Barrier) else None

    def pass_barrier(self) -> None:
        barrier, size, _ = self._waiting.pop(self.slow_lane.popleft())
        assert isinstance(barrier, Barrier)
        self._bytes_out += size
        barrier.passed.release()

    def take_files(self) -> None:
        """Fill `files` from the slow lane, up to its next barrier."""
        while self.slow_lane and self._files_bytes < self._batch_limit and not self.next_barrier():
            found = self._waiting.pop(self.slow_lane.popleft(), None)
            if found and isinstance(found[0], Files):
                self._files_bytes += found[1]
                self.files.append(found[0])

    def finish_files(self) -> None:
        self.files = []
        self._bytes_out, self._files_bytes = self._bytes_out + self._files_bytes, 0


def _joined(parts: list[Records]) -> Records:
    if len(parts) == 1:
        return parts[0]
    data = b"".join([part.data for part in parts])
    return Records(parts[0].run, data, sum([part.events for part in parts]))
