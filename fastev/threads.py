"""fastev's own threads."""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

from fastev.settings import thread_limit

T = TypeVar("T")

_PREFIX = "fastev-"
_local = threading.local()


def start_thread(
    name: str, target: Callable[..., object], *args: object
) -> threading.Thread | None:
    """Start a daemon thread, or return None where Python cannot, as while it shuts down.

    Its context is empty. Free-threaded Python would give it the caller's, and so for good any
    filter of warnings that the caller has set for a moment.
    """
    if sys.is_finalizing():
        return None
    run = contextvars.Context().run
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
    """`[work(i) for i in range(count)]`, on this thread and `count - 1` others.

    A call that fails or finds no thread is made again on this one, where it can raise.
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

    others = [start_thread("kernel", share, i) for i in range(1, count)]
    share(0)
    for thread in filter(None, others):
        thread.join()
    return [results[i] if i in results else work(i) for i in range(count)]


def on_own_thread() -> bool:
    """Whether this is one of our threads, where finalizers can run too and must not wait."""
    return threading.current_thread().name.startswith(_PREFIX)
