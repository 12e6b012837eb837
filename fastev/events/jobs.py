"""Work that callers leave for the background, and sharing it among spare cores."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from fastev._proto.wire_pb2 import Event, Summary
from fastev.events.buffers import Buffer
from fastev.events.store import Asset
from fastev.threads import cores_to_use, run_together

Output: TypeAlias = Summary | Event | Asset

_LOOK_AHEAD = 128
_AHEAD_SECONDS = 0.1


@dataclasses.dataclass(slots=True)
class Job:
    """Work for the background. What `build` returns is written at this step and time."""

    tag: str
    build: Callable[[], Iterable[Output]]
    step: int
    wall_time: float
    run: str = ""
    nbytes: int = 0  # What `build` keeps alive, besides `buffer`.
    buffer: Buffer | None = None  # Recycled once `build` has run.
    scalars: bool = False  # Dropped last in an outage.
    # A part of `build` that may run early, on any thread, and keeps its result for `build`.
    prepare: Callable[[], object] | None = None


def prepare_together(first: Job, queue: collections.deque[Any]) -> None:
    """Prepare `first` and the next jobs in the queue side by side, if there are any.

    A core for each tensor is faster than all cores on each in turn. Only the queue's one reader
    may call this: callers go on appending, which moves nothing. What fails here is tried again by
    `build`, which reports it.
    """

    def job_at(place: int) -> Job | None:
        item = queue[place] if place >= 0 else first
        return item if isinstance(item, Job) else None

    def work(_: int) -> None:
        for place in places:
            if place >= len(queue) or time.monotonic() > deadline:
                return
            if (job := job_at(place)) and job.prepare:
                prepare, job.prepare = job.prepare, None
                with contextlib.suppress(Exception):
                    prepare()

    following = map(job_at, range(min(len(queue), _LOOK_AHEAD)))
    waiting = sum(1 for job in following if job and job.prepare)
    if (count := min(cores_to_use(), waiting + 1)) > 1:
        places, deadline = iter(range(-1, _LOOK_AHEAD)), time.monotonic() + _AHEAD_SECONDS
        run_together(work, count)
