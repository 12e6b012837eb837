"""Encoded events on their way to storage: batching, retries, outages and dropping.

One thread takes a batch from the front of the queue and writes it. A write that fails is repeated,
with back-off, before anything else is tried; one that hangs is waited for and never issued again.
Either is an outage until that write ends well. Only in an outage, and only when the queue is past
its limit, is anything dropped.

`_lock` is shared by the two background threads alone. Callers only read.
"""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
import time

from fastev.diagnostics import warn
from fastev.pipeline.entries import Barrier, Entry, Files, Records, drop_order, events_in, size_of
from fastev.pipeline.store import Refused, Store, write_asset
from fastev.pipeline.worker import Worker

IDLE_SECONDS = 5.0
_FIRST_RETRY, _LAST_RETRY = 0.05, 2.0


class Outbox:
    def __init__(self, store: Store, where: str, limit: int, timeout: float) -> None:
        self.store = store
        self.worker = Worker("store", self._step)
        self.owner: object = None  # Kept alive by the storing thread, so that exit finds it.
        self.attempts = 0
        self.last_failed_attempt = 0
        self._where = where
        self._limit = limit
        self._timeout = timeout
        self._batch_limit = max(min(store.batch_bytes, limit // 4), 1)
        self._lock = threading.Lock()
        self._queue: collections.deque[Entry] = collections.deque()
        self._queue_bytes = 0
        self._barriers = 0
        self._due = 0.0
        self._batch: collections.deque[Entry] = collections.deque()
        self._batch_bytes = 0
        self._writing_since: float | None = None
        self._outage: str | None = None
        self._retry_at = 0.0
        self._hurry = False
        self._back_off = _FIRST_RETRY
        self._dropped = 0
        self._refused: collections.Counter[str] = collections.Counter()  # By run or tag.
        self._last_used = 0.0

    @property
    def nbytes(self) -> int:
        # A huge batch that is stuck cannot be dropped, and must not make us drop all the rest.
        return self._queue_bytes + min(self._batch_bytes, self._batch_limit)

    @property
    def empty(self) -> bool:
        return not (self._queue or self._batch)

    @property
    def stalled(self) -> bool:
        since = self._writing_since
        return since is not None and time.monotonic() - since > self._timeout

    def outage(self) -> str | None:
        """What is wrong with the storage, if anything."""
        if self._outage is None and self.stalled:
            self._begin_outage(f"no answer for {self._timeout:g} s")
        return self._outage

    def losses(self) -> str:
        """What has not been written, in words."""
        waiting = sum(map(events_in, self._batch.copy() + self._queue.copy()))
        dropped = f" and {self._dropped:,} were dropped" if self._dropped else ""
        return f"{waiting:,} events are not written yet{dropped}"

    def retry_now(self) -> None:
        self._hurry = True
        self.worker.wake()

    def add(self, entries: list[Entry]) -> None:
        """Queue entries, if any, and keep within the limit during an outage."""
        failing = self.outage()
        with self._locked():
            if not self._queue:
                self._due = time.monotonic() + self.store.linger
            self._queue += entries
            self._queue_bytes += sum(map(size_of, entries))
            barriers = [entry for entry in entries if isinstance(entry, Barrier)]
            self._barriers += len(barriers)
            first_drop = not self._dropped
            if failing and self.nbytes > self._limit:
                self._drop(self.nbytes - self._limit * 7 // 8)
        if first_drop and self._dropped:
            warn(
                f"the backlog for {self._where} is full: dropping events, the largest first, "
                "until the storage is back"
            )
        for barrier in barriers:
            barrier.encoded = True
        if entries:
            self.worker.wake()

    def _locked(self) -> contextlib.AbstractContextManager[object]:
        """At the very end the threads are frozen, one of them perhaps with the lock."""
        return contextlib.nullcontext() if sys.is_finalizing() else self._lock

    def _drop(self, excess: int) -> None:
        doomed = set()
        for entry in sorted(filter(events_in, self._queue), key=drop_order):
            if excess <= 0:
                break
            doomed.add(id(entry))
            excess -= size_of(entry)
            self._queue_bytes -= size_of(entry)
            self._dropped += events_in(entry)
        self._queue = collections.deque(entry for entry in self._queue if id(entry) not in doomed)

    def _step(self, stay: bool) -> float | None:
        while self._batch or self._take_batch():
            if (wait := self._retry_at - time.monotonic()) > 0 and not self._hurry:
                return wait
            entry = self._batch[0]
            if isinstance(entry, Barrier):
                self._pass(entry)
            elif self._write(entry):
                self._batch.popleft()
                self._last_used = time.monotonic()
        self._batch_bytes = 0
        if self._queue:
            return max(self._due - time.monotonic(), 0.0)
        return IDLE_SECONDS if time.monotonic() - self._last_used < IDLE_SECONDS else None

    def _take_batch(self) -> bool:
        """Move what is due to `_batch`, with each run's records joined into one write."""
        with self._locked():
            urgent = self._barriers or self._queue_bytes >= self._batch_limit
            if not self._queue or not (urgent or time.monotonic() >= self._due):
                return False
            runs: dict[str, list[Records]] = {}
            others: list[Entry] = []
            size = taken = 0
            for entry in self._queue:
                if size >= self._batch_limit:
                    break
                size, taken = size + size_of(entry), taken + 1
                if isinstance(entry, Records):
                    runs.setdefault(entry.run, []).append(entry)
                else:
                    others.append(entry)
                    if isinstance(entry, Barrier):
                        self._barriers -= 1
                        if entry.closing:
                            break
            for run, parts in runs.items():
                data = b"".join([part.data for part in parts])
                self._batch.append(Records(run, data, sum(map(events_in, parts))))
            self._batch += others
            for _ in range(taken):  # Only now, so that `empty` is never true in between.
                self._queue.popleft()
            self._queue_bytes -= size
            self._batch_bytes = size
            return True

    def _pass(self, barrier: Barrier) -> None:
        if barrier.closing:
            self._writing_since = time.monotonic()
            self.store.close()
            self._succeeded()
            self._last_used = -IDLE_SECONDS
            if lost := self._refused.total():
                warn(f"in all, {lost:,} events had no usable path in {self._where}")
                self._refused.clear()
        self._batch.popleft()
        barrier.passed.release()

    def _write(self, entry: Records | Files) -> bool:
        """Whether we are done with this entry."""
        self._hurry = False
        self.attempts += 1
        self._writing_since = time.monotonic()
        try:
            if isinstance(entry, Records):
                self.store.append(entry.run, entry.data)
            else:
                for asset in entry.assets:
                    self._writing_since = time.monotonic()
                    write_asset(self.store, self._where, asset)
        except Refused as error:
            if not self._refused[entry[0]]:
                warn(f"events for {entry[0]!r} in {self._where} are lost: {error}")
            self._refused[entry[0]] += events_in(entry)
        except Exception as error:  # Each storage client has errors of its own.
            self._writing_since = None
            self._retry_at = time.monotonic() + self._back_off
            self._back_off = min(2 * self._back_off, _LAST_RETRY)
            self._begin_outage(f"{type(error).__name__}: {error}")
            self.last_failed_attempt = self.attempts
            return False
        self._succeeded()
        return True

    def _begin_outage(self, cause: str) -> None:
        known, self._outage = self._outage, cause
        if known is None:
            warn(f"cannot write to {self._where} ({cause}); keeping events in memory and retrying")

    def _succeeded(self) -> None:
        self._writing_since = None
        self._outage = None
        self._retry_at, self._back_off = 0.0, _FIRST_RETRY
        if self._dropped:
            with self._locked():
                dropped, self._dropped = self._dropped, 0
            warn(f"{self._where} can be written again; {dropped:,} events were dropped")
