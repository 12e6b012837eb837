"""A background thread that exists only while it has work."""

from __future__ import annotations

import contextlib
import queue
import sys
import threading
from collections.abc import Callable

from fastev.threads import start_thread


class Worker:
    """Calls `step` after each `wake`, and after as many seconds as it last returned.

    The thread ends when `step` returns None. `wake` takes no lock and waits for none, so a signal
    handler or a finalizer may call it, even from the middle of another `wake`. Threads contend for
    `_turn` themselves, which makes starting one too many harmless.
    """

    def __init__(self, name: str, step: Callable[[bool], float | None]) -> None:
        self._name = name
        self._step = step  # Its argument says whether it may ask to be called again.
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._turn = threading.Lock()
        self._thread: threading.Thread | None = None

    def wake(self) -> None:
        if self._bell.empty():
            self._bell.put(None)
        if sys.is_finalizing():  # Daemon threads are frozen by now.
            self._step(False)
        elif not self._turn.locked() and not start_thread(self._name, self._run, True):
            self._run(False)

    def join(self, timeout: float) -> None:
        if (thread := self._thread) and not sys.is_finalizing():
            thread.join(timeout)

    def _run(self, stay: bool) -> None:
        while not self._bell.empty() and self._turn.acquire(blocking=False):
            try:
                self._thread = threading.current_thread() if stay else None
                delay: float | None = 0.0
                while delay is not None:
                    with contextlib.suppress(queue.Empty):
                        self._bell.get(timeout=delay)
                    delay = self._step(stay)
                    if not stay:
                        break
            finally:
                self._turn.release()
