"""Work that callers leave for the background, and doing it in batches or on spare cores."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import threading
import time
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import Any, TypeAlias

from fastev.format.records import Message
from fastev.pipeline.buffers import Buffer
from fastev.pipeline.outgoing import Barrier
from fastev.pipeline.store import Asset
from fastev.runtime.threads import cores_to_use, run_together

Output: TypeAlias = Message | Asset

_LOOK_AHEAD = 128
_BATCH = 32  # With more, what they work on would leave the cache.
_AHEAD_SECONDS = 0.1


@dataclasses.dataclass(slots=True)
class Job:
    """Work for the background. What `build` returns is written at this step and time.

    In an outage, a job's messages are kept or dropped together.
    """

    tag: str
    build: Callable[[], Iterable[Output]]
    stamp: tuple[int, float] | None  # None if `build` returns nothing.
    run: str = ""
    nbytes: int = 0  # What `build` keeps alive, besides `buffer`.
    buffer: Buffer | None = None  # Recycled once `build` has run.
    scalars: bool = False  # Dropped last in an outage.
    # A part of `build` that may run early, on any thread, and keeps its result for `build`.
    prepare: Callable[[], object] | None = None
    # Does a part of `build` early, for many jobs at once. It gets the `build` of each.
    batch: Callable[[list[Any]], object] | None = None
    batched: bool = dataclasses.field(default=False, init=False)  # `batch` has been called for it.
    # Where its records go for the caller who waits to hand them to a `Tap`.
    tapped: SimpleQueue[bytes] | None = dataclasses.field(default=None, init=False)
    # The bytes of all jobs up to this one. `Pipeline.submit` sets it.
    total_after: int = dataclasses.field(default=0, init=False)


def output_bytes(output: Output) -> int:
    """How much memory a finished output holds."""
    if isinstance(output, Asset):
        return len(output.data)
    return len(output) if isinstance(output, bytes) else output.ByteSize()


def run_batch(first: Job, queue: collections.deque[Any]) -> None:
    """Call the `batch` of `first` for it and for the next jobs in the queue that have the same.

    Only the queue's one reader may call this: callers go on appending, which moves nothing. What
    fails here is tried again by each `build` alone, which reports it.
    """
    batch, builds = first.batch, []
    assert batch is not None
    for item in [first, *_following(queue)]:
        if isinstance(item, Job) and item.batch is batch and not item.batched:
            item.batched = True
            builds.append(item.build)
            if len(builds) == _BATCH:
                break
    with contextlib.suppress(Exception):
        batch(builds)


def _following(queue: collections.deque[Any]) -> list[Any]:
    return list(map(queue.__getitem__, range(min(len(queue), _LOOK_AHEAD))))


def prepare_together(first: Job, queue: collections.deque[Any]) -> None:
    """Prepare `first` and the next jobs in the queue side by side.

    A core for each tensor is faster than all cores on each in turn. One core is left to the caller
    until it waits: its copies would be slower without, and could reuse no buffer meanwhile. The
    queue and failures are treated as in `run_batch`.
    """
    following = _following(queue)
    waiting = sum(1 for item in following if isinstance(item, Job) and item.prepare)
    awaited = bool(following) and any(type(item) is Barrier for item in [*following, queue[-1]])
    if awaited and not waiting:
        return  # Someone waits for this job alone, so it may as well have all the cores.
    count, finished = min(max(cores_to_use() - (not awaited), 1), waiting + 1), threading.Event()
    places = itertools.count(-1)  # Unlike a range, it gives no two threads the same number.
    end = _LOOK_AHEAD if count > 1 else 0
    deadline = time.monotonic() + _AHEAD_SECONDS

    def work(_: int) -> None:
        for place in places:
            if place >= min(len(queue), end) or finished.is_set() or time.monotonic() > deadline:
                break
            item = queue[place] if place >= 0 else first
            if isinstance(item, Job) and (prepare := item.prepare):
                item.prepare = None
                with contextlib.suppress(Exception):
                    prepare()
        finished.set()

    run_together(work, count)
