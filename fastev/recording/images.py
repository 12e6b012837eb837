"""Logging pictures and videos: check and copy here, convert and encode in the background."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastev._proto.wire_pb2 import Summary
from fastev.inputs.arguments import Stamp, labels_for, positive_float, positive_int, value_count
from fastev.inputs.arrays import Array, describe, to_reals
from fastev.recording.pictures import pillow_batch
from fastev.recording.recorder import Recorder, check_event_size
from fastev.runtime.diagnostics import require
from fastev.summaries import pixels

Image = require("PIL.Image", "media", "logging images and videos")

from fastev.summaries import drawing  # noqa: E402
from fastev.summaries.images import image_summary, picture, video_summary  # noqa: E402

_COLUMNS = 8
_GIF_SIDE, _GIF_SECONDS = 65535, 655


def log_images(
    recorder: Recorder,
    tag: Any,
    images: Any,
    stamp: Stamp,
    dataformats: Any,
    columns: Any = _COLUMNS,
    normalize: bool = False,
    captions: Any = None,
) -> None:
    batch = _batch(images, dataformats)
    across = min(positive_int(columns, "columns"), len(batch))
    _check_grid(batch, across)
    texts = None if captions is None else _labels(len(batch), captions, "captions")
    check_event_size(drawing.captioned_bytes(batch, texts) if texts else 0)
    tag = recorder.tag(tag, "image")

    def build(batch: Array) -> Iterator[Summary]:
        levels = pixels.normalized(batch) if normalize else pixels.to_bytes(batch)
        if texts is None:
            yield image_summary(tag, picture(pixels.tiled(levels, across)))
        else:
            yield image_summary(tag, drawing.captioned(pixels.coloured(levels), texts, across))

    recorder.defer_arrays(tag, build, [batch], stamp, sum(map(len, texts or ())))


def log_boxes(
    recorder: Recorder,
    tag: Any,
    image: Any,
    boxes: Any,
    stamp: Stamp,
    rescale: Any,
    dataformats: Any,
    labels: Any,
) -> None:
    batch, corners = _batch(image, dataformats), _corners(boxes)
    across, scale = min(_COLUMNS, len(batch)), positive_float(rescale, "rescale")
    _check_grid(batch, across, max(scale, 1))
    texts = None if labels is None else _labels(len(corners), labels, "labels")
    tag = recorder.tag(tag, "image")

    def build(batch: Array, corners: Array) -> Iterator[Summary]:
        drawn = picture(pixels.tiled(pixels.coloured(pixels.to_bytes(batch)), across))
        drawing.draw_boxes(drawn, corners, texts)
        width, height = (max(int(side * scale), 1) for side in drawn.size)
        yield image_summary(tag, drawn.resize((width, height), Image.Resampling.LANCZOS))

    recorder.defer_arrays(tag, build, [batch, corners], stamp, sum(map(len, texts or ())))


def log_feature_maps(recorder: Recorder, tag: Any, tensor: Any, stamp: Stamp) -> None:
    is_batch = len(getattr(tensor, "shape", ())) == 4 and len(tensor) > 0
    maps = _reals(tensor[0] if is_batch else tensor)
    if maps.ndim not in (3, 4) or not maps.size:
        raise ValueError(f"expected the axes (C, H, W) or (N, C, H, W), got {describe(tensor)}")
    tag = recorder.tag(tag, "image")

    def build(maps: Array) -> Iterator[Summary]:
        levels = np.stack([pixels.stretched(channel) for channel in maps])[..., None]
        grid = pixels.tiled(levels, math.ceil(math.sqrt(len(maps))), gap=1, fill=255)
        yield image_summary(tag, picture(grid))

    recorder.defer_arrays(tag, build, [maps[0] if maps.ndim == 4 else maps], stamp)


def log_video(recorder: Recorder, tag: Any, video: Any, stamp: Stamp, fps: Any) -> None:
    clips, rate = _reals(video), positive_float(fps, "fps")
    if clips.ndim != 5 or clips.shape[2] not in (1, 3, 4) or not clips.size:
        raise ValueError(
            f"expected the axes (N, T, C, H, W) with 1, 3 or 4 channels, got {describe(video)}"
        )
    count, _, _, height, width = clips.shape
    rows = 2 ** ((count.bit_length() - 1) // 2)  # As in torch, both sides are powers of two.
    columns = 2 ** (count - 1).bit_length() // rows
    if max(rows * height, columns * width) > _GIF_SIDE or rate * _GIF_SECONDS < 1:
        raise ValueError(
            f"a GIF has at most {_GIF_SIDE:,} pixels a side and {_GIF_SECONDS} s a frame, "
            f"got {describe(video)} at fps={fps}"
        )
    tag = recorder.tag(tag, "image")

    def build(frames: Array) -> Iterator[Summary]:
        grids = (pixels.tiled(pixels.to_bytes(frame), columns, rows) for frame in frames)
        yield video_summary(tag, grids, rate)

    recorder.defer_arrays(tag, build, [clips.transpose(1, 0, 3, 4, 2)], stamp)


def _batch(images: Any, dataformats: Any) -> Array:
    batch = pillow_batch(images)
    return pixels.as_batch(*((_reals(images), dataformats) if batch is None else (batch, "NHWC")))


def _reals(values: Any) -> Array:
    check_event_size(value_count(values))
    return to_reals(values)


def _check_grid(batch: Array, columns: int, scale: float = 1) -> None:
    count, height, width, channels = batch.shape
    tiles = -(-count // columns) * columns
    check_event_size(int(min(scale, 1e9) ** 2 * tiles * height * width * max(channels, 3)))


def _labels(count: int, labels: Any, what: str) -> list[str]:
    texts = labels_for(count, labels, what)
    if (longest := max(map(len, texts), default=0)) > drawing.LONGEST_LABEL:
        raise ValueError(
            f"{what} may have {drawing.LONGEST_LABEL} characters each, got {longest}; try add_text"
        )
    return [drawing.drawable(text) for text in texts]


def _corners(boxes: Any) -> Array:
    corners = np.atleast_2d(to_reals(boxes))
    if not corners.size:
        return np.empty((0, 4))
    if corners.ndim != 2 or corners.shape[1] < 4 or not np.isfinite(corners[:, :4]).all():
        raise ValueError(
            f"box_tensor must be rows of finite (xmin, ymin, xmax, ymax), got {describe(boxes)}"
        )
    return corners
