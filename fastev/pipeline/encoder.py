"""The encoding thread: from the queue to the outbox, in order and within the memory budget."""

from __future__ import annotations

import collections
import enum
import itertools
import time
from collections.abc import Iterator
from typing import Any

from fastev.format.records import message_record, stamp_fields
from fastev.format.scalars import Scalar, records_by_run
from fastev.pipeline import lifecycle
from fastev.pipeline.buffers import BufferPool
from fastev.pipeline.destination import Destination
from fastev.pipeline.jobs import Job, prepare_together, run_batch
from fastev.pipeline.outgoing import Barrier, Files, Records
from fastev.pipeline.store import Asset
from fastev.pipeline.storer import Storer
from fastev.pipeline.tap import Tap
from fastev.pipeline.totals import RunningTotal
from fastev.pipeline.worker import IDLE_SECONDS, Worker
from fastev.runtime.diagnostics import AlreadyTold, warn
from fastev.runtime.threads import before_waiting

TICK = 0.2
"""How often the encoder looks at the queue by itself, in seconds."""

MAX_QUEUED = 1 << 15
_SCALAR_BYTES = 200
_URGENT_BYTES = 1 << 15
_HAND_OVER_FROM = 256


class Phase(enum.Enum):
    CLOSED = enum.auto()  # Nothing was encoded since the last closing barrier.
    OPEN = enum.auto()
    ENCODING = enum.auto()  # Items may have left the queue and not reached the outbox.


def is_urgent(item: object) -> bool:
    """Whether someone waits for this, or it holds too much memory to wait for the next tick.

    A job with a `batch` waits for company.
    """
    if isinstance(item, Job):
        large = item.nbytes >= _URGENT_BYTES and not item.batch
        return large or item.buffer is not None or item.tapped is not None
    return isinstance(item, Barrier)


class Encoder:
    def __init__(self, destination: Destination, storer: Storer, synchronous: bool) -> None:
        self.queue: collections.deque[Any] = collections.deque()  # Scalar, Job or Outgoing.
        self.attention = 0
        """A caller who makes the queue longer than this has to call `Pipeline.attend`.

        It is 0 when there is no thread or every event is written at once, and otherwise the room
        that is left.
        """
        self.phase = Phase.CLOSED
        self.submitted = RunningTotal()  # The bytes of all jobs so far.
        # The greatest `total_after` of a job that has run. A sum would keep for good the bytes of
        # a job that Ctrl-C kept out of the queue. This misses at most one job for each caller.
        self._finished = 0
        self.buffers = BufferPool()
        self.tap = Tap(destination)
        self.worker = Worker("encode", self._work)
        self._synchronous = synchronous
        self._storer = storer
        self._outbox = storer.outbox
        self._where = destination.root
        self._limit = destination.max_pending_bytes

    # Any thread.

    def synchronous(self) -> bool:
        """Whether each event is written before its call returns."""
        return self._synchronous or lifecycle.exiting

    def caught_up(self) -> bool:
        return not self.queue and self.phase is not Phase.ENCODING

    def event_bytes(self) -> int:
        """The backlog, less the buffers."""
        jobs = -self._finished + self.submitted.value()
        return len(self.queue) * _SCALAR_BYTES + jobs + self._outbox.nbytes()

    # The encoding thread.

    def _work(self, stay: bool) -> Iterator[float]:
        if stay and self.queue and not any(map(is_urgent, self.queue.copy())):
            # Small events wait for the first tick as for any other. Encoding them now would
            # contend for the GIL with a caller who is most likely about to log more.
            yield self._rest()
        stay_until = 0.0
        while True:
            # Without a bound, a thread that logs without pause would keep us from the chores below.
            if count := len(self.queue):
                with before_waiting(self._hand_over):
                    self._encode(count)
                stay_until = time.monotonic() + IDLE_SECONDS
            else:
                self._keep_within_limit()  # A write may have begun to hang meanwhile.
            self.buffers.trim()
            needed = time.monotonic() < stay_until or self._outbox.nbytes()
            if stay and needed and self.phase is Phase.OPEN:
                yield self._rest()
                continue
            self.buffers.clear()
            self.attention = 0
            if not (stay and self.queue):
                return

    def _rest(self) -> float:
        room = (self._limit - self.event_bytes() - self.buffers.nbytes()) // _SCALAR_BYTES
        self.attention = 0 if self.synchronous() else max(min(room, MAX_QUEUED), 0)
        return TICK

    def _encode(self, count: int) -> None:
        queue, outbox = self.queue, self._outbox
        hand_over_at, closing = time.monotonic() + TICK / 4, False
        # Scalars are dropped a group at a time, so a group is a small part of the backlog.
        group = min(max(self._limit // (16 * _SCALAR_BYTES), 1), 4096)
        try:
            self.phase = Phase.ENCODING
            if count > 0 and type(queue[0]) in (tuple, Job) and not self.tap.is_open:
                self.tap.look()  # Not for a mere flush or close: that writer is no longer in use.
            while count > 0:
                closing = False
                if type(queue[0]) is tuple:
                    count -= self._encode_scalars(min(count, group))
                elif type(queue[0]) is Job:
                    count -= 1
                    self._run(queue.popleft())
                else:
                    count -= 1
                    closing = self._pass_on(queue.popleft())
                if outbox.unsent() > _HAND_OVER_FROM or time.monotonic() > hand_over_at:
                    self._hand_over()
                    hand_over_at = time.monotonic() + TICK / 4
            self._hand_over()
        finally:
            self.phase = Phase.CLOSED if closing else Phase.OPEN

    def _encode_scalars(self, most: int) -> int:
        """Encode the scalars at the front of the queue, and say how many they were."""
        queue = self.queue
        scalars: list[Scalar] = []
        for _ in itertools.repeat(None, most):
            item = queue.popleft()
            if type(item) is not tuple:
                queue.appendleft(item)
                break
            scalars.append(item)
        for run, data, events in records_by_run(scalars):
            self._outbox.add(records := Records(run, data, events, scalars=True))
            if self.tap.is_open:
                self.tap.give_later(records)
        return len(scalars)

    def _pass_on(self, item: Records | Barrier) -> bool:
        """Say whether it closes the writer."""
        closing = isinstance(item, Barrier) and item.closing
        if closing:  # First, because exit may freeze this thread once the barrier has passed.
            self.attention = 0
            self.buffers.clear()
        self._keep_within_limit()  # Whoever waits is told of losses, so those come first.
        self._outbox.add(item)
        self._storer.worker.wake()
        return closing

    def _run(self, job: Job) -> None:
        if is_urgent(job) and self._outbox.unsent():
            self._hand_over()  # They must not wait for a long job.
        records, assets = [], []
        try:
            if job.batch and not job.batched:
                run_batch(job, self.queue)
            if job.prepare:
                prepare_together(job, self.queue)
            stamp = stamp_fields(*job.stamp) if job.stamp else b""
            for output in job.build():
                if isinstance(output, Asset):
                    assets.append(output)
                else:
                    records.append(message_record(output, stamp))
        except AlreadyTold:
            assets.clear()
        except Exception as error:
            assets.clear()  # One may name another that is missing.
            when = f" at step {job.stamp[0]}" if job.stamp else ""
            warn(f"could not log {job.tag!r}{when}: {type(error).__name__}: {error}")
        if data := b"".join(records):
            self._outbox.add(Records(job.run, data, len(records), job.scalars))
        if job.tapped is not None:
            job.tapped.put(data)
        elif data and self.tap.is_open:
            self.tap.give_later(Records(job.run, data))
        if assets:
            self._outbox.add(Files(job.tag, assets))
        if job.buffer:
            self.buffers.give(job.buffer)
        self._finished = max(self._finished, job.total_after)

    def _hand_over(self) -> None:
        self._keep_within_limit()
        if self._outbox.unsent():
            self._outbox.send()
            self._storer.worker.wake()

    def _keep_within_limit(self) -> None:
        """Only in an outage, and only past the limit, is anything dropped."""
        outbox = self._outbox
        if self._storer.outage() and outbox.nbytes() > self._limit:
            before, reported = outbox.dropped, outbox.reported
            outbox.drop(outbox.nbytes() - self._limit * 7 // 8)
            if reported == before < outbox.dropped:
                warn(
                    f"the backlog for {self._where} is full: dropping events, the largest first, "
                    "until the storage is back"
                )
