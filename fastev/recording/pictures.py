"""The pixels of pillow's images and matplotlib's figures, which know their own axes."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from fastev.inputs.arrays import Array, describe
from fastev.summaries.pixels import to_bytes


def pillow_batch(images: Any) -> Array | None:
    """NHWC levels, if this is a pillow image or a list of them."""
    if not (found := _instances(images, "PIL.Image", "Image")):
        return None
    mode = "RGBA" if any(image.has_transparency_data for image in found) else "RGB"
    return _padded([_levels(image, mode) for image in found])


def figure_pixels(figure: Any) -> Array:
    """CHW levels, or NCHW for a list. matplotlib is not thread-safe, so the caller draws."""
    if not (figures := _instances(figure, "matplotlib.figure", "Figure")):
        raise TypeError(f"expected a matplotlib Figure or a list of them, got {describe(figure)}")
    batch = _padded([_drawn(each) for each in figures]).transpose(0, 3, 1, 2)
    return batch if isinstance(figure, list | tuple) else batch[0]


def close_figures(figure: Any) -> None:
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        for each in _instances(figure, "matplotlib.figure", "Figure"):
            pyplot.close(each)


def _instances(given: Any, module: str, name: str) -> list[Any]:
    """One object or a list of them as a list, which is empty unless all are of this class."""
    kind = getattr(sys.modules.get(module), name, ())
    parts = given if isinstance(given, list | tuple) else [given]
    return list(parts) if all(isinstance(part, kind) for part in parts) else []


def _padded(pictures: list[Array]) -> Array:
    """A batch of HWC levels, with white beside the smaller ones."""
    shape = np.max([each.shape for each in pictures], axis=0)
    batch = np.full((len(pictures), *shape), 255, np.uint8)
    for tile, each in zip(batch, pictures, strict=True):
        tile[: each.shape[0], : each.shape[1]] = each
    return batch


def _levels(image: Any, mode: str) -> Array:
    if image.mode.startswith(("I", "F")):
        image = sys.modules["PIL.Image"].fromarray(_grey(np.asarray(image)))
    elif image.mode == "La":  # pillow has no direct way from this one.
        image = image.convert("LA")
    return np.asarray(image.convert(mode))


def _grey(values: Array) -> Array:
    """The modes of more than 8 bits do not say which value is white."""
    top = values.max(where=np.isfinite(values), initial=0)
    if values.dtype.kind == "f" and top < 2:
        return to_bytes(values)
    return to_bytes(values / 65535 if top >= 256 else (values + 0.5) / 255)


def _drawn(figure: Any) -> Array:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    own: Any = figure.canvas
    canvas: Any = FigureCanvasAgg(figure)
    try:
        canvas.draw()
        return np.asarray(canvas.buffer_rgba())[..., :3]
    finally:
        figure.set_canvas(own)
