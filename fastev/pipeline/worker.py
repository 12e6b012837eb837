"""A background thread that exists only while it has work."""

from __future__ import annotations

import contextlib
import queue
import sys
import threading
from collections.abc import Callable, Iterator

from fastev.runtime.arithmetic import in_default_mode
from fastev.runtime.threads import start_thread

IDLE_SECONDS = 5.0
"""How long a thread stays after its last work."""


class Worker:
    """Runs the generator `work` on a thread, which rests for the seconds yielded or until `wake`.

    The thread ends with the generator. Where there can be no thread, `wake` itself runs
    `work(False)` up to its first rest.

    `wake` waits for no lock, so a signal handler or a finalizer may call it, even from the middle
    of another `wake`. Threads contend for `_turn` themselves, which makes starting one too many
    harmless.
    """

    def __init__(self, name: str, work: Callable[[bool], Iterator[float]]) -> None:
        self._name = name
        self._work = work
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._turn = threading.Lock()
        self._thread: threading.Thread | None = None

    @in_default_mode
    def wake(self) -> None:
        if self._bell.empty():
            self._bell.put(None)
        if sys.is_finalizing():  # Daemon threads are frozen by now.
            next(self._work(False), None)
        elif not self._turn.locked() and not start_thread(self._name, self._run, True):
            self._run(False)

    def join(self, timeout: float) -> None:
        if (thread := self._thread) and not sys.is_finalizing():
            thread.join(timeout)

    def _run(self, stay: bool) -> None:
        while not self._bell.empty() and self._turn.acquire(blocking=False):
            try:
                self._thread = threading.current_thread() if stay else None
                self._rest(0)
                for seconds in self._work(stay):
                    if not stay:
                        break
                    self._rest(seconds)
            finally:
                self._turn.release()

    def _rest(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._bell.get(timeout=seconds)
