"""The callers' side of the pipeline. The package's docstring has the table of shared state."""

from __future__ import annotations

import contextlib
import queue
import sys
import time

from fastev.format.records import crc32c
from fastev.format.scalars import Scalar, records_by_run
from fastev.pipeline import lifecycle
from fastev.pipeline.buffers import Buffer
from fastev.pipeline.destination import Destination
from fastev.pipeline.encoder import MAX_QUEUED, TICK, Encoder, Phase, is_urgent
from fastev.pipeline.jobs import Job
from fastev.pipeline.outgoing import Barrier, Records
from fastev.pipeline.storer import Storer
from fastev.pipeline.tap import caller
from fastev.runtime.diagnostics import warn
from fastev.runtime.threads import dismiss_helpers, on_own_thread

_POLL = 0.005
_BRIEF_TRY_SECONDS = 2.0
_JOB_BYTES = 1000


class Pipeline:
    def __init__(self, destination: Destination, purge_step: int | None, synchronous: bool) -> None:
        crc32c()  # An import in the background could be cut off by a fork or by exit.
        self.destination = destination
        self._limit = destination.max_pending_bytes
        self._start(purge_step, synchronous)
        lifecycle.register(self)
        if purge_step is not None:  # Resuming is an event, so the file is made now.
            self.encoder.queue.append(Records("", b"", 0))
            self.attend()

    def _start(self, purge_step: int | None, synchronous: bool) -> None:
        self._storer = Storer(self.destination, purge_step, owner=self)
        self.encoder = Encoder(self.destination, self._storer, synchronous)
        self._fresh = not self.destination.remote

    def restart_in_child(self) -> None:
        """After a fork: what was pending is the parent's to write, and its threads are gone."""
        self._storer.leave_to_parent()
        tap = self.encoder.tap
        tap.restart()
        self._start(None, synchronous=True)
        self.encoder.tap = tap

    @property
    def pending_bytes(self) -> int:
        return self.encoder.event_bytes() + self.encoder.buffers.nbytes()

    def borrow(self, nbytes: int) -> Buffer | None:
        """Memory for a job's snapshot, or None if the backlog has no room for it now."""
        return self.encoder.buffers.take(nbytes, self._room())

    def has_room(self, nbytes: int) -> bool:
        """Whether the backlog can take a job that keeps this much alive."""
        if nbytes > self._room() - self.encoder.buffers.nbytes():
            self.encoder.buffers.clear()
        return nbytes <= self._room() - self.encoder.buffers.nbytes()

    def _room(self) -> int:
        return self._limit - self.encoder.event_bytes() - 2 * _JOB_BYTES

    def submit(self, job: Job) -> None:
        if self._fresh and job.stamp:
            self._begin_run(job.run)
        tap = self.encoder.tap
        wanted = tap.is_open and job.stamp and (job.scalars or tap.wants_all)
        if not (wanted and caller.waits and _can_wait()):
            self._queue(job)
        elif records := self._encoded(job):
            tap.give([Records(job.run, records)])

    def _queue(self, job: Job) -> None:
        encoder = self.encoder
        job.total_after = encoder.submitted.add(job.nbytes + _JOB_BYTES)
        encoder.queue.append(job)
        if (
            len(encoder.queue) > encoder.attention
            or is_urgent(job)
            or encoder.event_bytes() + encoder.buffers.nbytes() > self._limit
        ):
            self.attend()

    def _encoded(self, job: Job) -> bytes:
        """Queue a job, and wait for its records."""
        job.tapped = queue.SimpleQueue()
        self._queue(job)
        while True:
            self.encoder.worker.wake()
            with contextlib.suppress(queue.Empty):
                return job.tapped.get(timeout=_POLL)

    def submit_scalars(self, scalars: list[Scalar]) -> None:
        if self._fresh and scalars:
            self._begin_run(scalars[0][0][0])
        encoder = self.encoder
        if encoder.tap.is_open and caller.waits and _can_wait():
            self._submit_tapped(scalars)
            return
        encoder.queue.extend(scalars)
        if len(encoder.queue) > encoder.attention:
            self.attend()

    def _submit_tapped(self, scalars: list[Scalar]) -> None:
        encoded = [Records(*one, scalars=True) for one in records_by_run(scalars)]
        self.encoder.queue.extend(encoded)
        self.attend()
        self.encoder.tap.give(encoded)

    def _catch_up(self) -> None:
        if _can_wait():
            self.encoder.tap.wait()

    def _begin_run(self, run: str) -> None:
        """Programs look for the file once their first call has returned."""
        self._fresh = False
        if _can_wait() and not self.encoder.synchronous():
            self._storer.begin_run(run)

    def event_file(self, run: str) -> str | None:
        """The name of the run's latest file, with all that was logged. It is made if need be."""
        self.store_all()
        if run not in self._storer.store.newest:
            self.encoder.queue.append(Records(run, b"", 0))
            self.store_all()
        return self._storer.store.newest.get(run)

    def store_all(self) -> bool:
        """Wait until all is stored, even where events are gathered. Say whether that worked."""
        return self._settle(closing=False) and not self._storer.trouble

    def attend(self) -> None:
        """See that what was queued gets written, and wait if the backlog is full."""
        encoder = self.encoder
        if encoder.synchronous():
            self._settle(closing=False)
            return
        encoder.worker.wake()
        while self.pending_bytes > self._limit or len(encoder.queue) > MAX_QUEUED:
            encoder.worker.wake()
            encoder.buffers.clear()
            stuck = encoder.caught_up() and (
                not self._storer.outbox.nbytes() or self._storer.outage()
            )
            if stuck or not _can_wait():
                return
            time.sleep(_POLL / 5)

    def flush(self, strict: bool = False) -> None:
        """Wait until all that was logged is stored, unless the store gathers events."""
        if not self._storer.store.linger:
            self._settle(closing=False, last_try=self._brief_try() if strict else None)
        elif self.encoder.tap.is_open and _can_wait():
            self._encoded(Job("flush", tuple, None))  # And so is all before it.
        self._catch_up()
        if strict and (cause := self._storer.outage()):
            raise OSError(self._complaint(cause))
        if strict and (trouble := self._storer.trouble):
            raise OSError(trouble)

    def close(self, strict: bool = False) -> None:
        """Store all that was logged, and give up files, threads and buffers."""
        is_stored = self._settle(closing=True, last_try=self._brief_try())
        self._catch_up()
        if is_stored:
            self.encoder.worker.join(TICK / 4)
            self._storer.worker.join(TICK / 4)
            dismiss_helpers()
            if strict and (trouble := self._storer.trouble):
                raise OSError(trouble)
        elif _can_wait() and (cause := self._storer.outage()):
            if strict:
                raise OSError(self._complaint(cause))
            warn(self._complaint(cause))

    def drain(self) -> bool:
        """Before the process ends, store all that was logged. Say whether that worked."""
        patience = _BRIEF_TRY_SECONDS if self._storer.stalled() else self.destination.timeout
        is_stored = self._settle(closing=False, last_try=patience)
        self._catch_up()
        return is_stored and not self._storer.trouble

    def _brief_try(self) -> float:
        return 0.0 if self._storer.stalled() else _BRIEF_TRY_SECONDS

    def _complaint(self, cause: str) -> str:
        return f"cannot write to {self.destination.root} ({cause}): {self._storer.losses()}"

    def _settle(self, closing: bool, last_try: float | None = None) -> bool:
        """Wait until all is stored or there is an outage, and say whether all is stored.

        The storage may be back by now. So with `last_try`, an outage ends the wait only once a
        write that began after this call has failed too, or after that many seconds.
        """
        encoder, storer = self.encoder, self._storer
        done = (Phase.CLOSED,) if closing else (Phase.CLOSED, Phase.OPEN)
        insists = last_try is not None
        is_empty = not encoder.queue and encoder.phase in done and not storer.outbox.nbytes()
        if is_empty and not (insists and (storer.trouble or storer.status.failure)):
            return _can_wait()
        known = storer.outage()
        if known and not insists:
            encoder.worker.wake()
            return False
        barrier, deadline = Barrier(closing, insists), None
        encoder.queue.append(barrier)
        encoder.worker.wake()
        while _can_wait():
            if barrier.passed.acquire(timeout=_POLL):
                return True
            if not storer.outage():
                continue
            if last_try is None:
                break
            # What is reported as unwritten is counted in the outbox, so let it get there.
            if barrier.place is None:
                continue
            if deadline is None:  # A write that began to hang in this call has had its time.
                deadline = time.monotonic() + (last_try if known or not storer.stalled() else 0)
            if storer.status.failed_for >= barrier.place or time.monotonic() >= deadline:
                break
        return False


def _can_wait() -> bool:
    return not (sys.is_finalizing() or on_own_thread())
