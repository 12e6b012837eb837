"""Arrays as pictures: their axes, their range and their tiling. No encoding."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from fastev.inputs.arrays import Array, describe

_CHANNELS = (1, 2, 3, 4)  # Grey, grey and alpha, RGB, RGBA.
_USUAL = {2: ("HW",), 3: ("CHW", "HWC", "NHW"), 4: ("NCHW", "NHWC")}


def as_batch(data: Array, dataformats: Any) -> Array:
    """A view of `data` with the axes N, H, W and C."""
    if not isinstance(dataformats, str):
        raise TypeError(f'dataformats must be a string such as "CHW", got {describe(dataformats)}')
    axes = dataformats.upper()
    if len(set(axes)) != len(axes) or not set("HW") <= set(axes) <= set("NCHW"):
        raise ValueError(f"dataformats must order H, W and optionally C and N, got {dataformats!r}")
    if not data.size:
        raise ValueError(f"expected at least one pixel, got {describe(data)}")
    if not _fits(data, axes):
        fitting = [f'dataformats="{a}"' for a in _USUAL.get(data.ndim, ()) if _fits(data, a)]
        advice = f"try {' or '.join(fitting)}" if fitting else "for more channels, add_feature_maps"
        raise ValueError(
            f'{describe(data)} is not "{axes}" with 1, 3 or 4 channels; '
            + (advice if data.ndim in _USUAL else "an image has 2 or 3 axes, a batch 3 or 4")
        )
    missing = "".join(itertools.filterfalse(axes.__contains__, "NC"))
    data = data.reshape(data.shape + (1,) * len(missing))
    return data.transpose([(axes + missing).index(axis) for axis in "NHWC"])


def _fits(data: Array, axes: str) -> bool:
    return data.ndim == len(axes) and ("C" not in axes or data.shape[axes.index("C")] in _CHANNELS)


def to_bytes(data: Array) -> Array:
    """Levels from 0 to 255. Integers are levels already; floats and bools run from 0 to 1."""
    if data.dtype == np.uint8:
        return data
    levels = np.empty_like(data, np.uint8)
    blocks = np.nditer(  # In blocks, so that the floats in between stay in the cache.
        [data, levels],
        ["external_loop", "buffered"],
        [["readonly"], ["writeonly"]],
        [np.float32, np.uint8],
        casting="unsafe",
        buffersize=1 << 16,
    )
    scale = np.float32(1 if data.dtype.kind in "iu" else 255)
    with blocks, np.errstate(all="ignore"):
        for source, target in blocks:
            scaled = source * scale
            np.fmax(scaled, 0, out=scaled)  # This also makes NaN black.
            target[...] = np.minimum(scaled, 255, out=scaled)
    return levels


def stretched(data: Array) -> Array:
    """Levels that run from the least finite value to the greatest."""
    values = data.astype(np.float64)
    values /= 2  # So that the range cannot overflow.
    finite = np.isfinite(values)
    low, high = values.min(where=finite, initial=np.inf), values.max(where=finite, initial=-np.inf)
    if low <= high:
        values -= low
        values /= (high - low) or 1.0
    return to_bytes(values)


def normalized(batch: Array) -> Array:
    """`stretched` for the colours of a whole batch. Opacity keeps its meaning."""
    if batch.shape[-1] in (1, 3):
        return stretched(batch)
    return np.concatenate([stretched(batch[..., :-1]), to_bytes(batch[..., -1:])], axis=-1)


def coloured(levels: Array) -> Array:
    """Grey as RGB, with or without opacity."""
    return levels[..., [0, 0, 0, 1][: levels.shape[-1] + 2]] if levels.shape[-1] < 3 else levels


def tiled(batch: Array, columns: int, rows: int = 0, gap: int = 0, fill: int = 0) -> Array:
    """One HWC picture of an NHWC batch, row by row."""
    count, height, width, channels = batch.shape
    rows = rows or -(-count // columns)
    if rows == columns == 1:
        return batch[0]  # type: ignore[no-any-return]
    grid = np.full((rows, height + gap, columns, width + gap, channels), fill, batch.dtype)
    for row, first in enumerate(range(0, count, columns)):
        tiles = batch[first : first + columns]
        grid[row, :height, : len(tiles), :width] = tiles.transpose(1, 0, 2, 3)
    picture = grid.reshape(rows * (height + gap), columns * (width + gap), channels)
    return picture[: picture.shape[0] - gap, : picture.shape[1] - gap]
