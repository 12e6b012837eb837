"""Copies that the background can read after the caller has changed the originals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastev.inputs.arrays import Array
from fastev.pipeline.buffers import Buffer
from fastev.pipeline.pipeline import Pipeline
from fastev.runtime.threads import cores_to_use, run_together

_POOL_FROM = 1 << 15
_ALIGNMENT = 64
_BYTES_PER_THREAD = 1 << 23


class Snapshot(NamedTuple):
    arrays: list[Array]
    nbytes: int  # Outside `buffer`.
    buffer: Buffer | None


def take_snapshot(pipeline: Pipeline, arrays: Sequence[Array]) -> Snapshot | None:
    """Copies of the arrays, or None if the backlog has no room for them."""
    sizes = [-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays]
    if (total := sum(sizes)) < _POOL_FROM:
        return Snapshot([array.copy("K") for array in arrays], total, None)
    if (buffer := pipeline.borrow(total)) is None:
        return None
    copies, start = [], 0
    for array, size in zip(arrays, sizes, strict=True):
        copies.append(_copy(array, buffer.data[start:]))
        start += size
    return Snapshot(copies, 0, buffer)


def _copy(array: Array, memory: Array) -> Array:
    """A copy in the same order of memory, which is the quickest to make."""
    axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    source = array.transpose(axes)
    copy = np.ndarray(source.shape, source.dtype, memory)
    if (count := min(cores_to_use(), array.nbytes // _BYTES_PER_THREAD)) > 1:
        copies, sources = (np.array_split(each.squeeze(), count) for each in (copy, source))
        run_together(lambda i: np.copyto(copies[i], sources[i]), count)
    else:
        np.copyto(copy, source)
    return copy.transpose([axes.index(axis) for axis in range(array.ndim)])
