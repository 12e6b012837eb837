"""Copies of a pipeline's records, for listeners whose code may be slow.

A program's own call hands over what it has logged before it returns, as with other writers. All
else goes by a thread of the tap's, so that a listener holds up neither training nor the files.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from fastev.pipeline.destination import Destination
from fastev.pipeline.outgoing import Records, size_of
from fastev.pipeline.worker import Worker
from fastev.runtime.diagnostics import WarnOnce
from fastev.runtime.threads import on_own_thread

Listener: TypeAlias = Callable[[Sequence[Records]], None]

_BATCH = 256
_POLL = 0.002


class _Caller(threading.local):
    waits = True


caller = _Caller()
"""While `caller.waits` is False, what this thread logs goes to listeners by the tap's thread."""


class Tap:
    """This one never opens, so the pipeline does nothing for it."""

    def __init__(self, destination: Destination) -> None:
        self.is_open = False
        self.wants_all = False  # Or only scalars.
        self._most_bytes, self._timeout = destination.max_pending_bytes // 4, destination.timeout
        self._warn_once = WarnOnce()
        self.restart()

    def restart(self) -> None:
        """Begin with no backlog, as a forked child must."""
        self._noted: Sequence[Listener] | None = None
        self._backlog: collections.deque[tuple[Sequence[Listener], Records]] = collections.deque()
        self._bytes_in = self._bytes_out = 0
        self._busy_since: float | None = None
        self._worker = Worker("track", self._work)

    def look(self, run: str = "") -> None:
        """Open if a listener has come. Any thread may call it, with a run that will get events."""

    def listeners(self) -> Sequence[Listener]:
        """Those for what this thread logs now."""
        return ()

    def note_listeners(self) -> None:
        """Let `give_later` serve this thread's listeners, even if they have left by then."""
        if not on_own_thread():
            self._noted = self.listeners()

    def give(self, records: Sequence[Records]) -> None:
        self._call(self.listeners(), records)

    def give_later(self, records: Records) -> None:
        """For the encoding thread."""
        if not (listeners := self.listeners() if self._noted is None else self._noted):
            return
        if self._bytes_in - self._bytes_out > self._most_bytes:
            self._warn_once(
                "a tracker cannot keep up and misses some values; the event files have them all"
            )
            return
        self._bytes_in += size_of(records)
        self._backlog.append((listeners, records))
        self._worker.wake()

    def wait(self) -> None:
        """Until the listeners have the present backlog, or one of them hangs."""
        goal = self._bytes_in
        while self._bytes_out < goal:
            if (since := self._busy_since) is not None and time.monotonic() - since > self._timeout:
                self._warn_once(
                    f"a tracker has not answered for {self._timeout:g} s and may miss some values; "
                    "the event files have them all"
                )
                return
            time.sleep(_POLL)

    @contextlib.contextmanager
    def surviving(self) -> Iterator[None]:
        """A block in which a listener's code may fail."""
        try:
            yield
        except Exception as error:
            self._warn_once(
                f"a tracker may miss what is logged ({type(error).__name__}: {error}); "
                "the event files are not affected",
                topic=type(error).__name__,
            )

    def _call(self, listeners: Sequence[Listener], records: Sequence[Records]) -> None:
        for listener in listeners:
            with self.surviving():
                listener(records)

    def _work(self, stay: bool) -> Iterator[float]:
        while count := min(len(self._backlog), _BATCH):
            batch = [self._backlog.popleft() for _ in range(count)]
            for listeners, group in itertools.groupby(batch, lambda entry: entry[0]):
                records = [one for _, one in group]
                try:
                    self._busy_since = time.monotonic()
                    self._call(listeners, records)
                finally:
                    self._busy_since = None
                    self._bytes_out += sum(map(size_of, records))
        yield from ()
