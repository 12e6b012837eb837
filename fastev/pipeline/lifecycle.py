"""What happens to open pipelines when the process forks or ends. No signal handler is installed.

Pipelines are emptied twice. The first time is when the main thread ends, through the hook that
`concurrent.futures` uses: it also runs in a `multiprocessing` child, and before executors, which
storage clients need, refuse work. The second is `atexit`, after the user's other threads have
ended. Whatever is logged later still is written before its call returns.

A pool's worker gets to neither: it may be terminated as soon as it has returned its last result.
So it empties its pipelines before it returns any.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastev.pipeline.pipeline import Pipeline

_pipelines: set[weakref.ref[Pipeline]] = set()
exiting = False
_hooked: set[bool] = set()
_PROCESS_MODULES = ("multiprocessing", "multiprocess")  # The second is a widely used copy.


def register(pipeline: Pipeline) -> None:
    _pipelines.add(weakref.ref(pipeline, _pipelines.discard))
    _hook_results()
    remote = pipeline.destination.remote
    if remote not in _hooked:
        _hooked.add(remote)
        with contextlib.suppress(RuntimeError):  # The main thread has already ended.
            if remote:  # The hook that was added last runs first.
                import concurrent.futures.thread  # noqa: F401
            threading._register_atexit(_main_thread_ended)  # type: ignore[attr-defined]


def _children() -> list[Any]:
    """This process, as each module that knows it to be a child sees it."""
    modules = [sys.modules.get(name) for name in _PROCESS_MODULES]
    return [module.current_process() for module in modules if module and module.parent_process()]


def _hook_results() -> None:
    """Pools and executors start a worker with a queue for its results, which has no buffer.

    Its `put` is bound by now, so the hook goes on its connection. If these private names are
    missing, a terminated worker loses its last moments as any killed process does.
    """
    for process in _children():
        for given in getattr(process, "_args", ()):
            if type(given).__name__.endswith("Queue") and not hasattr(given, "_buffer"):
                pipe: Any = getattr(given, "_writer", None)
                if hasattr(pipe, "send_bytes") and "send_bytes" not in vars(pipe):
                    pipe.send_bytes = functools.partial(_store_then, pipe.send_bytes)


def _store_then(send: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    for pipeline in _alive():
        pipeline.store_all()
    send(*args, **kwargs)


def _alive() -> list[Pipeline]:
    return [pipeline for ref in _pipelines.copy() if (pipeline := ref())]


def _main_thread_ended() -> None:
    for pipeline in _alive():
        if not pipeline.drain() and _children():
            pipeline.close()  # For its warning, since a child may not get to `atexit`.


def _process_ends() -> None:
    global exiting
    exiting = True
    for pipeline in _alive():
        pipeline.close()


def _forked() -> None:
    for pipeline in _alive():
        pipeline.restart_in_child()


atexit.register(_process_ends)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forked)
