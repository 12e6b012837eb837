"""`profile_batch`, with the profiler of each Keras backend."""

from __future__ import annotations

import contextlib
import importlib
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from fastev.watching.profiler import trace_handler
from fastev.writer import SummaryWriter

_Profiling = Iterator[Callable[[], None]]


def batch_range(profile_batch: Any) -> range:
    """The batches to profile, counted from 1."""
    try:
        given = profile_batch or 0
        ends = [int(part) for part in given.split(",")] if isinstance(given, str) else given
        ends = ends if isinstance(ends, list | tuple) else [ends]
        first, last = map(operator.index, ends if len(ends) != 1 else [*ends, *ends])
        if 0 <= first <= last:
            return range(max(first, 1), last + 1)
    except (TypeError, ValueError):
        pass
    raise ValueError(
        "profile_batch must be 0, a batch's number, or a first and a last number such as (10, 20); "
        f"got {profile_batch!r}"
    )


@contextlib.contextmanager
def _torch(writer: SummaryWriter, batches: range) -> _Profiling:
    from torch.profiler import ProfilerAction, profile

    def schedule(batch: int) -> ProfilerAction:
        if batch >= batches.stop:
            return ProfilerAction.NONE
        last = max(batch, batches.start) == batches[-1]
        return ProfilerAction.RECORD_AND_SAVE if last else ProfilerAction.RECORD

    profiler = profile(schedule=schedule, on_trace_ready=trace_handler(writer))
    profiler.step_num = batches.start
    with profiler:
        yield profiler.step


@contextlib.contextmanager
def _jax(writer: SummaryWriter, batches: range) -> _Profiling:
    with importlib.import_module("jax").profiler.trace(writer.log_dir):
        yield lambda: None


@contextlib.contextmanager
def _tensorflow(writer: SummaryWriter, batches: range) -> _Profiling:
    with importlib.import_module("tensorflow").profiler.experimental.Profile(writer.log_dir):
        yield lambda: None


PROFILERS: dict[str, Callable[[SummaryWriter, range], AbstractContextManager[Callable[[], None]]]]
PROFILERS = {"torch": _torch, "jax": _jax, "tensorflow": _tensorflow}
"""For each backend, a block that is profiled. It gives a function to call after each batch."""
