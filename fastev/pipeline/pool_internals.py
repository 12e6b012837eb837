"""The private names of process pools that fastev uses, and its patch of them.

If one is missing, a terminated worker loses its last moments, as any killed process does.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

_PROCESS_MODULES = ("multiprocessing", "multiprocess")  # The second is a widely used copy.


def as_child() -> list[Any]:
    """This process, as each module that knows it to be a child sees it."""
    modules = [sys.modules.get(name) for name in _PROCESS_MODULES]
    return [module.current_process() for module in modules if module and module.parent_process()]


def before_each_result(hook: Callable[[], None]) -> None:
    """In a pool's worker, call `hook` before a result is sent. Only the first hook is kept.

    Pools and executors start a worker with a queue for its results, which has no buffer. Its `put`
    is bound by now, so the patch goes on its connection.
    """
    for process in as_child():
        for given in getattr(process, "_args", ()):
            if type(given).__name__.endswith("Queue") and not hasattr(given, "_buffer"):
                pipe: Any = getattr(given, "_writer", None)
                if hasattr(pipe, "send_bytes") and "send_bytes" not in vars(pipe):
                    pipe.send_bytes = functools.partial(_send_after, hook, pipe.send_bytes)


def _send_after(hook: Callable[[], None], send: Callable[..., None], *args: Any) -> None:
    hook()
    send(*args)
