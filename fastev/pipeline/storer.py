"""The storing thread: from the outbox to the store, through retries and outages.

A write of records that fails is repeated, with back-off, before anything else is tried. One that
hangs is waited for and never issued again. Either is an outage until that write ends well.

Files that cannot be stored, and an event for which alone there is no room, are set aside instead.
Files are written in steps, and records go in between.
"""

from __future__ import annotations

import collections
import functools
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

from fastev.pipeline.assets import AssetWriter
from fastev.pipeline.destination import Destination
from fastev.pipeline.outbox import Outbox
from fastev.pipeline.outgoing import Files, Records
from fastev.pipeline.set_aside import SetAside
from fastev.pipeline.store import Asset, Refused, Unfit, pieces
from fastev.pipeline.worker import IDLE_SECONDS, Worker
from fastev.runtime.diagnostics import warn

_FIRST_RETRY, _LAST_RETRY = 0.05, 2.0
_SLOW_TURN = 0.05  # For how long files and barriers go before the next records.
_QUICK_WRITE = 0.2

_inherited: list[object] = []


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
        self.outbox = Outbox(batch_limit, store.large_bytes, store.linger)
        self.worker = Worker("store", self._work)
        self.status = Status(threading.Lock())
        self.trouble: str | None = None
        """What is set aside, or was given up by the last close, in words."""
        self._wanted: collections.deque[tuple[str, threading.Lock]] = collections.deque()
        self._owner = owner  # Kept alive by this thread, so that exit finds it.
        self._where = destination.root
        self._timeout = destination.timeout
        self._retry_at = 0.0
        self._back_off = _FIRST_RETRY
        self._aside = SetAside(destination.root, destination.max_pending_bytes // 4)
        self._assets = AssetWriter(store, destination.root)
        self._putting: Iterator[bool] | None = None
        self._slow_until = self._stay_until = 0.0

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

    def losses(self) -> str:
        """What has not been written, in words."""
        return self.outbox.losses(self.store.unpublished())

    def begin_run(self, run: str) -> None:
        """Have this run's file made ahead of all that is queued. Slow storage is not waited for."""
        made, deadline = threading.Lock(), time.monotonic() + 4 * _QUICK_WRITE
        made.acquire()
        self._wanted.append((run, made))
        self.worker.wake()
        while not made.acquire(timeout=_QUICK_WRITE / 10) and time.monotonic() < deadline:
            if (since := self.status.writing_since) is not None:
                deadline = min(deadline, since + _QUICK_WRITE)

    def leave_to_parent(self) -> None:
        """In a forked child. A mount may publish a file only when all have closed it."""
        if self._putting:
            _inherited.append(self._putting)  # Collecting it would finish its upload too early.
        if self.status.writing_since is None:  # Or closing may hang as that write does.
            self.store.forget()

    # The storing thread.

    def _work(self, stay: bool) -> Iterator[float]:
        if sys.is_finalizing() and self.status.writing_since is not None:
            return  # Exit has frozen a thread in that write, which must not be issued again.
        outbox, store = self.outbox, self.store
        while True:
            now = time.monotonic()
            idle = now >= self._stay_until
            if now < self._retry_at and outbox.last_barrier <= self.status.failed_for:
                yield self._retry_at - now
            elif outbox.batch:
                self._write_next()
            elif store.publish_in(idle) == 0:
                self._attempt(functools.partial(store.publish, idle))
            elif self._wanted:
                run, made = self._wanted.popleft()
                outbox.batch.append(Records(run, b"", 0))
                self._write_next()
                made.release()
            elif (self._putting or outbox.slow_lane) and now < self._slow_until:
                self._advance_slow_lane()
            elif (batch_in := outbox.due_in()) == 0:
                outbox.take_batch()
                if self._aside:
                    outbox.batch.extendleft(reversed(self._aside.take_before(outbox.batch)))
                self._slow_until = now + _SLOW_TURN
            elif self._putting or outbox.slow_lane:
                self._advance_slow_lane()
            elif (retry_in := self._aside.retry_in()) == 0:
                self._retry_aside()
            else:
                waits = (batch_in, retry_in, store.publish_in(idle), self._stay_until - now)
                if not (coming := [wait for wait in waits if wait is not None and wait >= 0]):
                    return
                yield min(coming)

    def _write_next(self) -> None:
        item = self.outbox.batch[0]
        if self._attempt(functools.partial(self._append, item)):
            self.outbox.batch.popleft()
            self._stay_until = time.monotonic() + IDLE_SECONDS
            if not self.outbox.batch:
                self._show_trouble()
                self.outbox.finish_batch()
                self._slow_until = time.monotonic() + _SLOW_TURN

    def _append(self, item: Records) -> None:
        try:
            (self.store.append_large if item.large else self.store.append)(item.run, item.data)
        except Refused as error:
            self._aside.refuse(item, str(error))
        except Unfit as error:
            self._aside.add(item, str(error))
        else:
            if self._aside:
                self._aside.note_stored(item)

    def _advance_slow_lane(self) -> None:
        outbox = self.outbox
        if self._putting:
            self._begin()
            if not next(self._putting, False):
                self._putting = None
                self._show_trouble()
                outbox.finish_files()
            self._succeeded()
        elif not (barrier := outbox.next_barrier()):
            outbox.take_files()
            self._putting = self._put_files(outbox.files)
        elif barrier.insists and self._aside:
            barrier.insists = False
            self._retry_aside()
        elif not barrier.closing or self._attempt(self.store.close):
            self._show_trouble()
            if barrier.closing:
                self._aside.give_up()
                self._stay_until = 0.0
            outbox.pass_barrier()

    def _put_files(self, group: list[Files]) -> Iterator[bool]:
        """In steps. A file that lists the others is merged once for all that were stored."""
        lists: dict[str, list[Files]] = {}
        for files in group:
            whole = [asset for asset in files.assets if not asset.merge]
            if (yield from self._put([files], whole)):
                self._aside.note_stored(files)
                for asset in files.assets:
                    if asset.merge:
                        lists.setdefault(asset.path, []).append(Files(files.tag, [asset]))
        for parts in lists.values():
            data = b"".join([piece for part in parts for piece in pieces(part.assets[0].data)])
            yield from self._put(parts, [parts[0].assets[0]._replace(data=data)])

    def _put(self, owners: list[Files], assets: list[Asset]) -> Generator[bool, None, bool]:
        try:
            for asset in assets:
                for _ in self._assets.write(asset):
                    yield True
                yield True
        except Refused as error:
            for files in owners:
                self._aside.refuse(files, str(error))
        except Exception as error:
            for files in owners:
                self._aside.add(files, _cause(error))
        else:
            return True
        return False

    def _retry_aside(self) -> None:
        items = self._aside.take_all()
        self.outbox.batch.extend(item for item in items if isinstance(item, Records))
        if group := [item for item in items if isinstance(item, Files)]:
            self._putting = self._put_files(group)

    def _show_trouble(self) -> None:
        """While files are being written, some may be out for another try."""
        self.trouble = self._aside.trouble() or (self.trouble if self._putting else None)

    def _attempt(self, call: Callable[[], None]) -> bool:
        """Say whether it worked. If not, there is an outage."""
        last_barrier = self.outbox.last_barrier
        self._begin()
        try:
            call()
        except Exception as error:  # Each storage client has errors of its own.
            self._retry_at = time.monotonic() + self._back_off
            self._back_off = min(2 * self._back_off, _LAST_RETRY)
            self._announce(self.status, _cause(error))
            self.status = Status(self.status.unannounced, None, _cause(error), last_barrier)
            return False
        self._succeeded()
        return True

    def _begin(self) -> None:
        unannounced, _, failure, failed_for = self.status
        self.status = Status(unannounced, time.monotonic(), failure, failed_for)

    def _succeeded(self) -> None:
        self.status = Status(threading.Lock())
        self._retry_at, self._back_off = 0.0, _FIRST_RETRY
        if dropped := self.outbox.dropped - self.outbox.reported:
            self.outbox.reported += dropped
            warn(f"{self._where} can be written again; {dropped:,} events were dropped")


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
