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
import os
import threading
import weakref
from typing import TYPE_CHECKING

from fastev.pipeline.pool_internals import as_child, before_each_result

if TYPE_CHECKING:
    from fastev.pipeline.pipeline import Pipeline

_pipelines: set[weakref.ref[Pipeline]] = set()
exiting = False
_hooked: set[bool] = set()


def register(pipeline: Pipeline) -> None:
    _pipelines.add(weakref.ref(pipeline, _pipelines.discard))
    before_each_result(_store_all)
    remote = pipeline.destination.remote
    if remote not in _hooked:
        _hooked.add(remote)
        with contextlib.suppress(RuntimeError):  # The main thread has already ended.
            if remote:  # The hook that was added last runs first.
                import concurrent.futures.thread  # noqa: F401
            threading._register_atexit(_main_thread_ended)  # type: ignore[attr-defined]


def _store_all() -> None:
    for pipeline in _alive():
        pipeline.store_all()


def _alive() -> list[Pipeline]:
    return [pipeline for ref in _pipelines.copy() if (pipeline := ref())]


def _main_thread_ended() -> None:
    for pipeline in _alive():
        if not pipeline.drain() and as_child():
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
