"""From the training thread to the outbox.

    callers --deque--> encoding thread --outbox--> storing thread

Callers append scalars and jobs to one deque, which fixes the order of events. One thread runs the
jobs and encodes the results in that order; another writes them, so reducing goes on while storage
hangs. Both start on demand and end when idle.

A caller never holds a lock, so a signal handler or finalizer that interrupts it may log and flush,
and Ctrl-C leaves nothing half done. Shared counters change by `+=` on an attribute, which CPython
does not interrupt. For a scalar a caller only appends and compares the deque's length with
`attention`: that is 0 when the encoder has to be started or every event written at once, and
otherwise the room that is left. The encoder looks at the deque every `_TICK` by itself.
"""

from __future__ import annotations

import collections
import itertools
import sys
import time
from typing import Any

from fastev.diagnostics import warn
from fastev.format.records import crc32c, message_record, stamp_fields
from fastev.format.scalars import Scalar, records_by_run
from fastev.pipeline import lifecycle
from fastev.pipeline.buffers import Buffer, BufferPool
from fastev.pipeline.destination import Destination
from fastev.pipeline.entries import Barrier, Entry, Files, Records, size_of
from fastev.pipeline.jobs import Job, prepare_together
from fastev.pipeline.outbox import IDLE_SECONDS, Outbox
from fastev.pipeline.store import Asset
from fastev.pipeline.worker import Worker
from fastev.threads import on_own_thread

_TICK = 0.2
_POLL = 0.005
_BRIEF_TRY_SECONDS = 2.0
_SCALAR_BYTES, _JOB_BYTES = 200, 1000
_MAX_QUEUED = 1 << 15
_URGENT_BYTES = 1 << 15


class Pipeline:
    def __init__(self, destination: Destination, purge_step: int | None, synchronous: bool) -> None:
        crc32c()  # An import in the background could be cut off by a fork or by exit.
        self.destination = destination
        self._start(purge_step, synchronous)
        lifecycle.register(self)
        if purge_step is not None:  # Resuming is an event, so the file is made now.
            self.queue.append(Records("", b"", 0))
            self.attend()

    def _start(self, purge_step: int | None, synchronous: bool) -> None:
        where = self.destination
        self.synchronous = synchronous
        self.queue: collections.deque[Any] = collections.deque()  # Scalar, Job or Entry.
        self.attention = 0
        self._limit = where.max_pending_bytes
        self._job_bytes = 0
        self._entries: list[Entry] = []  # Encoded, and not yet handed to the outbox.
        self._entry_bytes = 0
        self._buffers = BufferPool()
        self._outbox = Outbox(where.store(purge_step), where.root, self._limit, where.timeout)
        self._outbox.owner = self
        self._worker = Worker("encode", self._step)
        self._encoding = False
        self._open = False
        self._last_used = 0.0
        self._resting = True  # Whether the encoder's next step is the first of a new thread.

    def restart_in_child(self) -> None:
        """After a fork: what was pending is the parent's to write, and its threads are gone."""
        self._start(None, synchronous=True)

    # The callers' side.

    @property
    def pending_bytes(self) -> int:
        queued = len(self.queue) * _SCALAR_BYTES + self._job_bytes + self._entry_bytes
        return queued + self._buffers.nbytes + self._outbox.nbytes

    def borrow(self, nbytes: int) -> Buffer | None:
        """Memory for a job's snapshot, or None if the backlog has no room for it now."""
        others = self.pending_bytes - self._buffers.nbytes
        return self._buffers.take(nbytes, self._limit - others - 2 * _JOB_BYTES)

    def submit(self, job: Job) -> None:
        self._job_bytes += job.nbytes + _JOB_BYTES
        self.queue.append(job)
        urgent = job.buffer is not None or job.nbytes >= _URGENT_BYTES
        if urgent:
            self._resting = False
        if urgent or len(self.queue) > self.attention or self.pending_bytes > self._limit:
            self.attend()

    def submit_scalars(self, scalars: list[Scalar]) -> None:
        self.queue.extend(scalars)
        if len(self.queue) > self.attention:
            self.attend()

    def attend(self) -> None:
        """See that what was queued gets written, and wait if the backlog is full."""
        if self.synchronous:
            self._settle(closing=False)
            return
        self._worker.wake()
        while self.pending_bytes > self._limit or len(self.queue) > _MAX_QUEUED:
            self._worker.wake()
            self._buffers.clear()
            stuck = self._outbox.empty or self._outbox.outage()
            if (stuck and self._encoded) or not _can_wait():
                return
            time.sleep(_POLL / 5)

    def flush(self, strict: bool = False) -> None:
        """Wait until all that was logged is stored, unless the store gathers events."""
        if not self._outbox.store.linger:
            self._settle(closing=False, last_try=self._brief_try if strict else None)
        if strict and (cause := self._outbox.outage()):
            raise OSError(self._complaint(cause))

    def close(self, strict: bool = False) -> None:
        """Store all that was logged, and give up files, threads and buffers."""
        if self._settle(closing=True, last_try=self._brief_try):
            self._worker.join(_TICK / 4)
            self._outbox.worker.join(_TICK / 4)
        elif _can_wait() and (cause := self._outbox.outage()):
            if strict:
                raise OSError(self._complaint(cause))
            warn(self._complaint(cause))

    def drain(self) -> bool:
        """Before the process ends, store all that was logged. Say whether that worked."""
        patience = _BRIEF_TRY_SECONDS if self._outbox.stalled else self.destination.timeout
        return self._settle(closing=False, last_try=patience)

    @property
    def _brief_try(self) -> float:
        return 0.0 if self._outbox.stalled else _BRIEF_TRY_SECONDS

    @property
    def _encoded(self) -> bool:
        return not (self.queue or self._encoding)

    def _complaint(self, cause: str) -> str:
        return f"cannot write to {self.destination.root} ({cause}): {self._outbox.losses()}"

    def _settle(self, closing: bool, last_try: float | None = None) -> bool:
        """Wait until all is stored or there is an outage, and say whether all is stored.

        The storage may be back by now. So if the write that failed began before this call, there
        is one more attempt, of up to `last_try` seconds.
        """
        outbox = self._outbox
        if self._encoded and outbox.empty and not (closing and self._open):
            return _can_wait()
        attempts, deadline = outbox.attempts, 0.0
        if outbox.outage():
            if last_try is None:
                self._worker.wake()
                return False
            deadline = time.monotonic() + last_try
            outbox.retry_now()
        barrier = Barrier(closing)
        self.queue.append(barrier)
        self._resting = False
        self._worker.wake()
        while _can_wait():
            if barrier.passed.acquire(timeout=_POLL):
                return True
            if not outbox.outage():
                continue
            if last_try is None:
                break
            failed_again = outbox.last_failed_attempt > attempts
            if not (failed_again or deadline or outbox.stalled):
                deadline = time.monotonic() + last_try
                outbox.retry_now()
            # What is reported as unwritten is counted in the outbox, so let it get there.
            if (failed_again or time.monotonic() > deadline) and barrier.encoded:
                break
        return False

    # The encoding thread.

    def _step(self, stay: bool) -> float | None:
        if self._resting and stay and self.queue:
            # Small events wait for the first tick as for any other. Encoding them now would
            # contend for the GIL with a caller who is most likely about to log more.
            self._resting = False
            return self._rest()
        self._encoding = True
        try:
            # Without a bound, a thread that logs without pause would keep us from the chores below.
            self._encode(len(self.queue))
        finally:
            self._encoding = False
        self._buffers.trim()
        idle = time.monotonic() - self._last_used > IDLE_SECONDS
        if not stay or not self._open or (idle and self._outbox.empty):
            self._buffers.clear()
            self.attention, self._resting = 0, True
            if not self.queue:
                return None
            self._resting = False
            return 0.0
        return self._rest()

    def _rest(self) -> float:
        room = (self._limit - self.pending_bytes) // _SCALAR_BYTES
        self.attention = 0 if self.synchronous else max(min(room, _MAX_QUEUED), 0)
        return _TICK

    def _encode(self, count: int) -> None:
        handed_at = time.monotonic()
        # Scalars are dropped a group at a time, so a group is a small part of the backlog.
        group = min(max(self._limit // (16 * _SCALAR_BYTES), 1), 4096)
        while count > 0:
            self._open, self._last_used = True, handed_at
            count -= self._encode_next(min(count, group))
            if len(self._entries) > 64 or time.monotonic() - handed_at > _TICK / 4:
                self._hand_over()
                handed_at = time.monotonic()
        self._hand_over()

    def _encode_next(self, most: int) -> int:
        """Encode one item, or a run of scalars, and say how many that was."""
        if type(self.queue[0]) is tuple:
            scalars = self._take_scalars(most)
            for run, data, events in records_by_run(scalars):
                self._keep(Records(run, data, events, scalars=True))
            return len(scalars)
        item = self.queue.popleft()
        if isinstance(item, Job):
            if self._entries and (item.buffer or item.nbytes >= _URGENT_BYTES):
                self._hand_over()  # They must not wait for a long job.
            self._run(item)
        else:
            self._keep(item)
            if isinstance(item, Barrier) and item.closing:
                self._open = False
                self._buffers.clear()
        return 1

    def _take_scalars(self, most: int) -> list[Scalar]:
        queue = self.queue
        scalars = []
        for _ in itertools.repeat(None, most):
            item = queue.popleft()
            if type(item) is not tuple:
                queue.appendleft(item)
                break
            scalars.append(item)
        return scalars

    def _run(self, job: Job) -> None:
        records, assets = [], []
        try:
            if job.prepare:
                prepare_together(job, self.queue)
            stamp = stamp_fields(job.step, job.wall_time)
            for output in job.build():
                if isinstance(output, Asset):
                    assets.append(output)
                else:
                    records.append(message_record(output, stamp))
        except Exception as error:
            assets.clear()  # One may name another that is missing.
            warn(f"could not log {job.tag!r} at step {job.step}: {type(error).__name__}: {error}")
        if records:
            self._keep(Records(job.run, b"".join(records), len(records), job.scalars))
        if assets:
            self._keep(Files(job.tag, assets))
        if job.buffer:
            self._buffers.give(job.buffer)
        self._job_bytes -= job.nbytes + _JOB_BYTES

    def _keep(self, entry: Entry) -> None:
        self._entries.append(entry)
        self._entry_bytes += size_of(entry)

    def _hand_over(self) -> None:
        # Let go of them first: once they are written, exit may freeze this thread at any point.
        entries, self._entries = self._entries, []
        self._outbox.add(entries)
        self._entry_bytes = 0


def _can_wait() -> bool:
    return not (sys.is_finalizing() or on_own_thread())
