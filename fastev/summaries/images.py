"""The Images dashboard: PNG for pictures and GIF for videos. Needs pillow."""

from __future__ import annotations

import io
import zlib
from collections.abc import Iterable

import numpy as np
from PIL import Image

from fastev._proto.wire_pb2 import Summary
from fastev.inputs.arrays import Array

Image.preinit()  # Or the first `save` would import its formats, on a background thread.

_SHORTEST_FRAME_MS = 20  # Browsers show a shorter frame for a tenth of a second.


def picture(levels: Array) -> Image.Image:
    """From HWC bytes."""
    bands = [Image.fromarray(np.ascontiguousarray(band)) for band in np.moveaxis(levels, -1, 0)]
    if len(bands) == 1:
        bands *= 3
    return Image.merge({2: "LA", 3: "RGB", 4: "RGBA"}[len(bands)], bands)


def png(image: Image.Image) -> bytes:
    """The quickest level takes a fraction of the default's time, for slightly larger files."""
    stream = io.BytesIO()
    image.save(stream, "PNG", compress_level=zlib.Z_BEST_SPEED)
    return stream.getvalue()


def image_summary(tag: str, image: Image.Image) -> Summary:
    return _summary(tag, image, png(image))


def video_summary(tag: str, frames: Iterable[Array], fps: float) -> Summary:
    """An animation that loops, from frames of HWC bytes."""
    pictures = (Image.fromarray(f[..., 0]) if f.shape[-1] == 1 else picture(f) for f in frames)
    first, stream = next(pictures), io.BytesIO()
    first.save(
        stream,
        "GIF",
        save_all=True,
        append_images=pictures,
        duration=max(round(100 / fps) * 10, _SHORTEST_FRAME_MS),
        loop=0,
        disposal=2 if first.mode == "RGBA" else 0,  # Or a frame would show through the next.
    )
    return _summary(tag, first, stream.getvalue())


def _summary(tag: str, image: Image.Image, encoded: bytes) -> Summary:
    summary = Summary()
    proto = summary.value.add(tag=tag).image
    proto.width, proto.height = image.size
    proto.colorspace, proto.encoded_image_string = len(image.getbands()), encoded
    return summary
