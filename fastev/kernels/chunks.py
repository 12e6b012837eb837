"""Walking an array of any layout in bounded memory, on spare cores where that pays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from fastev.inputs.arrays import Array
from fastev.runtime.threads import cores_to_use, run_together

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
    count = min(cores_to_use(), data.size // per_thread) if data.size >= 2 * per_thread else 1
    bounds = [data.size * i // count for i in range(count + 1)]

    def run(i: int) -> T:
        with np.errstate(all="ignore"):
            return work(_chunks(data, dtype, bounds[i], bounds[i + 1], chunk))

    return run_together(run, count)


def is_flat(data: Array, dtype: np.dtype[Any]) -> bool:
    """Whether its memory is one aligned run of values of `dtype`."""
    return data.dtype == dtype and data.flags.forc and data.flags.aligned


def _chunks(data: Array, dtype: np.dtype[Any], start: int, stop: int, size: int) -> Iterator[Array]:
    if is_flat(data, dtype):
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
