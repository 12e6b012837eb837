"""Walking an array of any layout in bounded memory, on spare cores where that pays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from fastev.arrays import Array
from fastev.settings import thread_limit
from fastev.threads import start_thread

T = TypeVar("T")


def spread(
    work: Callable[[Iterable[Array]], T],
    data: Array,
    dtype: np.dtype[Any],
    per_thread: int,
    chunk: int,
) -> list[T]:
    """Split `data` into spans of at least `per_thread` values, and `work` through their chunks.

    Chunks are flat, contiguous, of `dtype`, and valid until the next one is taken.
    """
    count = min(thread_limit(), data.size // per_thread) if data.size >= 2 * per_thread else 1
    bounds = [data.size * i // count for i in range(count + 1)]
    results: dict[int, T] = {}

    def run(i: int) -> None:
        with np.errstate(all="ignore"):
            results[i] = work(_chunks(data, dtype, bounds[i], bounds[i + 1], chunk))

    def assist(i: int) -> None:
        try:
            run(i)
        except Exception:  # The span is run again below, where its error can be raised.
            return

    helpers = []
    for i in range(1, count):
        if helper := start_thread("kernel", assist, i):
            helpers.append(helper)
    run(0)
    for helper in helpers:
        helper.join()
    for i in range(count):
        if i not in results:
            run(i)
    return [results[i] for i in range(count)]


def _chunks(data: Array, dtype: np.dtype[Any], start: int, stop: int, size: int) -> Iterator[Array]:
    if data.dtype == dtype and data.flags.forc and data.flags.aligned:
        flat = data.ravel("K")
        for at in range(start, stop, size):
            yield flat[at : min(at + size, stop)]
    elif start < stop:
        walker = np.nditer(  # type: ignore[call-overload]
            data,
            flags=["external_loop", "buffered", "ranged"],
            op_flags=[["readonly", "contig", "aligned"]],
            op_dtypes=[dtype],
            casting="unsafe",
            buffersize=size,
        )
        walker.iterrange = (start, stop)
        yield from walker
