"""Checking, with TensorBoard's readers, that two writers wrote the same data."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.projector import ProjectorConfig

from fastev.histogram.edges import is_narrow


def check_agreement(ours: Path, theirs: Path, watched: bool = False) -> None:
    """Raise unless both directories hold the same, and hold something.

    With `watched`, ours is from `watch`. Its scalars and the outputs of blocks have no counterpart,
    nor have its finer buckets for a narrow weight, whose range and number of values are compared.
    """
    found, expected = _contents(ours, watched), _contents(theirs, watched)
    if watched:
        found = {
            key: found[key] for key in found if key in expected or "activations/" not in key[1]
        }
    if not expected or found != expected:
        differing = [key for key in {**found, **expected} if found.get(key) != expected.get(key)]
        raise RuntimeError(f"fastev and torch's writer did not write the same: {differing[:5]}")


def _contents(root: Path, watched: bool) -> dict[tuple[str, str], list[Any]]:
    contents: dict[tuple[str, str], list[Any]] = {}
    for file in sorted(root.rglob("*tfevents*")):
        run = str(file.parent.relative_to(root))
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                if value.HasField("histo") or not watched:
                    data = _data(value, zoomed=watched and value.tag.startswith("weights/"))
                    contents.setdefault((run, value.tag), []).append((event.step, data))
    for file in root.glob("projector_config.pbtxt"):
        for embedding in text_format.Parse(file.read_text(), ProjectorConfig()).embeddings:
            contents["projector", embedding.tensor_name] = [_points(root / embedding.tensor_path)]
    return contents


def _data(value: Any, zoomed: bool) -> object:
    if value.HasField("histo"):
        histo = value.histo
        if zoomed and is_narrow(histo.min, histo.max):
            return histo.min, histo.max, histo.num
        buckets = zip(histo.bucket_limit, histo.bucket, strict=True)
        return histo.min, histo.max, histo.num, [bucket for bucket in buckets if bucket[1]]
    if value.HasField("image"):
        return Image.open(io.BytesIO(value.image.encoded_image_string)).convert("RGB").tobytes()
    return value.simple_value


def _points(file: Path) -> bytes:
    """As the projector serves them: float32, from text or from raw bytes."""
    if file.suffix == ".tsv":
        return np.loadtxt(file, np.float64).astype(np.float32).tobytes()
    return file.read_bytes()
