"""fastev's own threads."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from fastev.runtime.arithmetic import in_default_mode
from fastev.runtime.settings import thread_limit

T = TypeVar("T")

_PREFIX = "fastev-"
_LINGER_SECONDS = 0.05
_local = threading.local()
_idle: list[tuple[threading.Thread, queue.SimpleQueue[_Offer | None]]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def start_thread(
    name: str, target: Callable[..., object], *args: object
) -> threading.Thread | None:
    """Start a daemon thread, or return None where Python cannot, as while it shuts down.

    Its context is empty. Free-threaded Python would give it the caller's, and so for good any
    filter of warnings that the caller has set for a moment. Nor does it keep the caller's mode of
    arithmetic.
    """
    if sys.is_finalizing():
        return None
    run = in_default_mode(contextvars.Context().run)
    thread = threading.Thread(target=run, args=(target, *args), name=_PREFIX + name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def cores_to_use() -> int:
    """How many threads this one may share its work among, itself included."""
    return 1 if getattr(_local, "sharing", False) else thread_limit()


def run_together(work: Callable[[int], T], count: int) -> list[T]:
    """`[work(i) for i in range(count)]`, on this thread and up to `count - 1` helpers.

    A call that fails is made again on this thread, where it can raise.
    """
    results: dict[int, T] = {}

    def share(i: int) -> None:
        before = getattr(_local, "sharing", False)
        try:
            _local.sharing = True
            with contextlib.suppress(Exception):
                results[i] = work(i)
        finally:
            _local.sharing = before

    offers = [_offer(functools.partial(share, i)) for i in range(1, count)]
    share(0)
    for offer in offers:
        if not offer.take():
            offer.done.acquire()
    return [results[i] if i in results else work(i) for i in range(count)]


def dismiss_helpers() -> None:
    """End the helpers that have nothing to do."""
    with contextlib.suppress(IndexError):
        while True:
            thread, inbox = _idle.pop()
            inbox.put(None)
            thread.join(_LINGER_SECONDS)


class _Offer:
    """A task for a helper. Whoever offered it takes it back if the helper is late or gone."""

    def __init__(self, task: Callable[[], None]) -> None:
        self._task = [task]
        self.done = threading.Lock()
        self.done.acquire()

    def take(self) -> bool:
        """Run the task, unless another thread has taken it."""
        try:
            task = self._task.pop()
        except IndexError:
            return False
        task()
        return True


def _offer(task: Callable[[], None]) -> _Offer:
    offer = _Offer(task)
    try:
        _idle.pop()[1].put(offer)
    except IndexError:
        start_thread("kernel", _help, offer)
    return offer


def _help(offer: _Offer | None) -> None:
    """Starting a thread takes as long as counting 300,000 values, so it stays for the next ones."""
    inbox: queue.SimpleQueue[_Offer | None] = queue.SimpleQueue()
    helper = (threading.current_thread(), inbox)
    while offer:
        try:
            offer.take()
            _idle.append(helper)
        finally:
            offer.done.release()
        try:
            offer = inbox.get(timeout=_LINGER_SECONDS)
        except queue.Empty:
            offer = None
    with contextlib.suppress(ValueError):
        _idle.remove(helper)


@contextlib.contextmanager
def before_waiting(chore: Callable[[], None]) -> Iterator[None]:
    """A block of background work. `chore` is what must not be held up if a part of it waits."""
    outer = getattr(_local, "chore", None)
    try:
        _local.chore = chore
        yield
    finally:
        _local.chore = outer


def prepare_to_wait() -> bool:
    """Do this thread's chore. Say whether it has one, and so keeps other work waiting too."""
    if chore := getattr(_local, "chore", None):
        chore()
    return chore is not None


def main_thread_has_ended() -> bool:
    """Also during the hooks that run as it ends, which the public sign does not cover."""
    return getattr(threading, "_SHUTTING_DOWN", False) or not threading.main_thread().is_alive()


def on_own_thread() -> bool:
    """Whether this is one of our threads, where finalizers can run too and must not wait."""
    return threading.current_thread().name.startswith(_PREFIX)
