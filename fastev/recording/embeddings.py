"""Logging embeddings for the projector."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastev._proto.plugins_pb2 import ProjectorConfig
from fastev._proto.wire_pb2 import Event
from fastev.inputs.arguments import Stamp, entries, label_text, labels_for, tag_text
from fastev.inputs.arrays import Array, describe, to_reals
from fastev.pipeline.jobs import Output
from fastev.pipeline.store import Asset
from fastev.recording.paths import directory_name
from fastev.recording.pictures import pillow_batch
from fastev.recording.recorder import Recorder
from fastev.runtime.diagnostics import require
from fastev.summaries import pixels, projector

_SPRITE_SIDE = 8192  # The most that the projector loads.


def log_embedding(
    recorder: Recorder, tag: Any, mat: Any, metadata: Any, header: Any, images: Any, stamp: Stamp
) -> None:
    tag, vectors = tag_text(tag), to_reals(mat)
    if vectors.ndim != 2 or not vectors.size:
        raise ValueError(f"mat must have a row of features for each point, got {describe(mat)}")
    table = b"" if metadata is None else _table(metadata, header, len(vectors))
    arrays = [] if images is None else [_thumbnails(images, len(vectors))]
    folder = f"{stamp.step:05}/{directory_name(tag.replace('%', '%25'))}"
    tsv = projector.VectorsTsv(vectors)

    def build(thumbnails: Array | None = None) -> Iterator[Output]:
        if not tsv.is_finite():
            recorder.warn_once(f"{tag!r} holds NaN or infinity, which the projector cannot place")
        entry = ProjectorConfig.Embedding(tensor_name=projector.tensor_name(tag, stamp.step))
        entry.tensor_path = f"{folder}/tensors.tsv"
        yield Asset(entry.tensor_path, tsv)
        if table:
            entry.metadata_path = f"{folder}/metadata.tsv"
            yield Asset(entry.metadata_path, table)
        if thumbnails is not None:
            sprite, size = _sprite(thumbnails)
            entry.sprite.image_path = f"{folder}/sprite.png"
            entry.sprite.single_image_dim.extend(size)
            yield Asset(entry.sprite.image_path, sprite)
        yield Asset(projector.CONFIG, projector.config_text(entry), projector.merged_config)
        yield Event()  # TensorBoard looks for the config only where there is an event file.

    nbytes, stored = len(tsv) + len(table), False
    if copied := recorder.pipeline.has_room(nbytes):
        tsv.copy_vectors()
    try:  # With no room for a copy, the caller waits while its own array is written.
        recorder.defer_arrays(tag, build, arrays, stamp, nbytes)
        stored = not copied and recorder.pipeline.store_all()
    finally:
        if not (copied or stored):
            tsv.copy_vectors()
    if not recorder.first_time(("embedding", folder)):
        recorder.warn_once(
            f"an embedding {tag!r} replaces an earlier one; give each a global_step of its own"
        )


def _table(metadata: Any, header: Any, count: int) -> bytes:
    """The projector takes the first line for a header if, and only if, it has several columns."""
    if header is None:
        header = getattr(metadata, "columns", ())  # A data frame's.
    names = [header] if isinstance(header, str) else entries(header, "metadata_header")
    rows = entries(metadata, "metadata")
    if len(rows) != count:
        raise ValueError(f"expected metadata for each of {count} points, got {len(rows)}")
    if len(names) > 1:
        what = "values in each row of metadata, as in metadata_header"
        return projector.metadata_tsv([labels_for(len(names), row, what) for row in [names, *rows]])
    if names:
        rows = [
            labels_for(1, row, "column of metadata")[0] if np.ndim(row) else row for row in rows
        ]
    return projector.metadata_tsv([[label_text(row)] for row in rows])


def _thumbnails(images: Any, count: int) -> Array:
    require("PIL.Image", "media", "label_img")
    import fastev.summaries.images  # noqa: F401  # Here, so that the background imports nothing.

    batch = pillow_batch(images)
    data = to_reals(images) if batch is None else batch.transpose(0, 3, 1, 2)
    is_batch = data.ndim == 3 or (data.ndim == 4 and 1 <= data.shape[1] <= 4)
    if not (is_batch and data.size and len(data) == count):
        raise ValueError(
            f"label_img must have the shape ({count}, C, H, W) or ({count}, H, W), "
            f"got {describe(images)}"
        )
    return pixels.as_batch(data, "NHW" if data.ndim == 3 else "NCHW")


def _sprite(thumbnails: Array) -> tuple[bytes, tuple[int, int]]:
    """A sheet with as many rows as columns, and the width and height of a thumbnail on it."""
    from PIL import Image

    from fastev.summaries.images import picture, png

    count, height, width, _ = thumbnails.shape
    side = math.ceil(math.sqrt(count))
    sheet = picture(pixels.tiled(pixels.to_bytes(thumbnails), side, side))
    if (shrink := max(_SPRITE_SIDE // side, 1) / max(height, width)) < 1:
        width, height = max(int(width * shrink), 1), max(int(height * shrink), 1)
        sheet = sheet.resize((side * width, side * height), Image.Resampling.BOX)
    return png(sheet), (width, height)
