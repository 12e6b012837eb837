"""The storing thread: from the outbox to the store, through retries and outages.

A write that fails is repeated, with back-off, before anything else is tried. One that hangs is
waited for and never issued again. Either is an outage until that write ends well.
"""

from __future__ import annotations

import collections
import sys
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from fastev.diagnostics import warn
from fastev.pipeline.destination import Destination
from fastev.pipeline.outbox import Outbox
from fastev.pipeline.outgoing import Files, Records, events_in
from fastev.pipeline.store import Refused, write_asset
from fastev.pipeline.worker import IDLE_SECONDS, Worker

_FIRST_RETRY, _LAST_RETRY = 0.05, 2.0


class Status(NamedTuple):
    """All that other threads know of the storage. It is one value, so its parts always agree."""

    unannounced: threading.Lock  # A new one after each success, so an outage has one warning.
    writing_since: float | None = None
    failure: str | None = None  # Why the last attempt failed.
    failed_for: int = -1  # The place of the last barrier that came before that attempt.


class Storer:
    def __init__(self, destination: Destination, purge_step: int | None, owner: object) -> None:
        self.store = store = destination.store(purge_step)
        batch_limit = max(min(store.batch_bytes, destination.max_pending_bytes // 4), 1)
        self.outbox = Outbox(batch_limit, store.linger)
        self.worker = Worker("store", self._work)
        self.status = Status(threading.Lock())
        self._owner = owner  # Kept alive by this thread, so that exit finds it.
        self._where = destination.root
        self._timeout = destination.timeout
        self._retry_at = 0.0
        self._back_off = _FIRST_RETRY
        self._refused: collections.Counter[str] = collections.Counter()  # By run or tag.

    # Any thread.

    def stalled(self) -> bool:
        return self._is_stalled(self.status)

    def outage(self) -> str | None:
        """What is wrong with the storage, if anything. The first to learn of it warns."""
        status = self.status
        cause = status.failure
        if cause is None and self._is_stalled(status):
            cause = f"no answer for {self._timeout:g} s"
        if cause:
            self._announce(status, cause)
        return cause

    def _is_stalled(self, status: Status) -> bool:
        since = status.writing_since
        return since is not None and time.monotonic() - since > self._timeout

    def _announce(self, status: Status, cause: str) -> None:
        if status.unannounced.acquire(blocking=False):
            warn(f"cannot write to {self._where} ({cause}); keeping events in memory and retrying")

    # The storing thread.

    def _work(self, stay: bool) -> Iterator[float]:
        if sys.is_finalizing() and self.status.writing_since is not None:
            return  # Exit has frozen a thread in that write, which must not be issued again.
        outbox, stay_until = self.outbox, 0.0
        while True:
            if outbox.batch:
                wait = self._retry_at - time.monotonic()
                if wait > 0 and outbox.last_barrier <= self.status.failed_for:
                    yield wait
                elif self._write(outbox.batch[0]):
                    outbox.batch.popleft()
                    stay_until = time.monotonic() + IDLE_SECONDS
                continue
            if outbox.barriers and outbox.barriers[-1].closing:
                self._close()
                stay_until = 0.0
            outbox.finish_batch()
            due = outbox.due_in()
            if due == 0:
                outbox.take_batch()
            elif due is None and time.monotonic() >= stay_until:
                return
            else:
                yield due or IDLE_SECONDS

    def _write(self, item: Records | Files) -> bool:
        """Whether we are done with this item."""
        last_barrier = self.outbox.last_barrier
        try:
            if isinstance(item, Records):
                self._begin()
                self.store.append(item.run, item.data)
            else:
                for asset in item.assets:
                    self._begin()
                    write_asset(self.store, self._where, asset)
        except Refused as error:
            if not self._refused[item[0]]:
                warn(f"events for {item[0]!r} in {self._where} are lost: {error}")
            self._refused[item[0]] += events_in(item)
        except Exception as error:  # Each storage client has errors of its own.
            self._retry_at = time.monotonic() + self._back_off
            self._back_off = min(2 * self._back_off, _LAST_RETRY)
            cause = f"{type(error).__name__}: {error}"
            self._announce(self.status, cause)
            self.status = Status(self.status.unannounced, None, cause, last_barrier)
            return False
        self._succeeded()
        return True

    def _close(self) -> None:
        self._begin()
        self.store.close()
        self._succeeded()
        if lost := self._refused.total():
            warn(f"in all, {lost:,} events had no usable path in {self._where}")
            self._refused.clear()

    def _begin(self) -> None:
        unannounced, _, failure, failed_for = self.status
        self.status = Status(unannounced, time.monotonic(), failure, failed_for)

    def _succeeded(self) -> None:
        self.status = Status(threading.Lock())
        self._retry_at, self._back_off = 0.0, _FIRST_RETRY
        if dropped := self.outbox.dropped - self.outbox.reported:
            self.outbox.reported += dropped
            warn(f"{self._where} can be written again; {dropped:,} events were dropped")
