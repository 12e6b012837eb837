"""Logging audio, PR curves, meshes, tensors, chart layouts and ONNX graphs."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from fastev._proto.wire_pb2 import Summary
from fastev.inputs.arguments import (
    Stamp,
    positive_float,
    positive_int,
    stamp,
    tag_text,
    value_count,
)
from fastev.inputs.arrays import Array, describe, is_tensor, to_numpy, to_reals
from fastev.recording.recorder import Recorder, check_event_size
from fastev.runtime.diagnostics import require
from fastev.summaries import audio, layouts
from fastev.summaries.graphs import graph_event
from fastev.summaries.meshes import mesh_summary, part_tag
from fastev.summaries.onnx_graphs import onnx_nodes
from fastev.summaries.pr_curves import curve, curve_summary
from fastev.summaries.tensors import DTYPES, plugin_summary, tensor_proto

_MAX_SAMPLE_RATE = 10**9
_MAX_THRESHOLDS = 100_000
_ROUNDING = 1e-4  # How far arithmetic may carry a probability past 0 or 1.


def log_audio(recorder: Recorder, tag: Any, sound: Any, when: Stamp, sample_rate: Any) -> None:
    check_event_size(2 * value_count(sound))
    frames = audio.as_frames(to_reals(sound))
    rate = round(positive_float(sample_rate, "sample_rate"))
    if not 1 <= rate <= _MAX_SAMPLE_RATE:
        raise ValueError(f"sample_rate must be from 1 to {_MAX_SAMPLE_RATE:,}, got {sample_rate}")
    tag = recorder.tag(tag, "audio")

    def build(frames: Array) -> Iterator[Summary]:
        if audio.is_too_loud(frames):
            recorder.warn_once(f"the samples of {tag!r} go past -1 or 1, and are clipped")
        yield audio.audio_summary(tag, frames, rate)

    recorder.defer_arrays(tag, build, [frames], when)


def log_pr_curve(
    recorder: Recorder,
    tag: Any,
    labels: Any,
    predictions: Any,
    weights: Any,
    num_thresholds: Any,
    when: Stamp,
) -> None:
    thresholds = positive_int(num_thresholds, "num_thresholds")
    if not 2 <= thresholds <= _MAX_THRESHOLDS:
        raise ValueError(f"num_thresholds must be from 2 to {_MAX_THRESHOLDS:,}, got {thresholds}")
    truth = _shares(labels, "labels must be 0 or 1", "compare them with one class")
    scores = _shares(predictions, "predictions must be from 0 to 1", "apply a sigmoid or softmax")
    if truth.squeeze().shape != scores.squeeze().shape:
        raise ValueError(
            f"expected a label for each prediction, got {describe(truth)} and {describe(scores)}"
        )
    mass = _weights(1.0 if weights is None else weights, truth.shape)
    tag = recorder.tag(tag, "PR curve")

    def build(truth: Array, scores: Array, mass: Array) -> Iterator[Summary]:
        mass = np.broadcast_to(mass, truth.shape).reshape(-1)
        yield curve_summary(tag, curve(truth.ravel(), scores.ravel(), mass, thresholds))

    recorder.defer_arrays(tag, build, [truth, scores, mass], when)


def _shares(values: Any, rule: str, advice: str) -> Array:
    data = to_reals(values)
    low, high = (float(data.min()), float(data.max())) if data.size else (0.0, 1.0)
    if not (low >= -_ROUNDING and high <= 1 + _ROUNDING):
        raise ValueError(f"{rule}, got values from {low:g} to {high:g}; {advice}")
    return data


def _weights(weights: Any, shape: tuple[int, ...]) -> Array:
    mass = to_reals(weights)
    if mass.squeeze().shape == tuple(size for size in shape if size != 1):
        mass = mass.reshape(shape)
    spreads = mass.ndim <= len(shape) and all(
        own in (1, size) for own, size in zip(mass.shape[::-1], shape[::-1], strict=False)
    )
    if not spreads or not (np.isfinite(mass) & (mass >= 0)).all():
        raise ValueError(
            f"weights must be finite, not negative and fit the shape {shape}, got {describe(mass)}"
        )
    return mass


def log_raw_pr_curve(recorder: Recorder, tag: Any, rows: list[Any], when: Stamp) -> None:
    data = [to_reals(row) for row in rows]
    if any(row.shape != (data[0].size,) or not 0 < row.size <= _MAX_THRESHOLDS for row in data):
        raise ValueError(
            "the counts, precision and recall must be flat and equally long, with at most "
            f"{_MAX_THRESHOLDS:,} thresholds; got the shapes {[row.shape for row in data]}"
        )
    tag = recorder.tag(tag, "PR curve")
    recorder.write(tag, curve_summary(tag, np.stack(data)), when)


def log_mesh(
    recorder: Recorder,
    tag: Any,
    vertices: Any,
    colors: Any,
    faces: Any,
    config: Any,
    when: Stamp,
    numbered: bool = False,
) -> None:
    check_event_size(4 * sum(map(value_count, (vertices, colors, faces))))
    points = _triples(vertices, "vertices")
    parts = {"VERTEX": points}
    if faces is not None:
        parts["FACE"] = corners = _triples(faces, "faces")
        if len(corners) != len(points) or not (corners < points.shape[1]).all():
            raise ValueError(
                f"faces must index each batch of vertices {points.shape} from 0, "
                f"got {describe(faces)} that goes up to {corners.max(initial=0)}"
            )
    if colors is not None:
        parts["COLOR"] = _triples(colors, "colors")
        if parts["COLOR"].shape != points.shape:
            raise ValueError(f"colors must match vertices {points.shape}, got {describe(colors)}")
    settings, names, tag = _json(config), list(parts), tag_text(tag)
    for name in names:
        recorder.tag(part_tag(tag, name, numbered), "mesh")

    def build(*arrays: Array) -> Iterator[Summary]:
        yield mesh_summary(tag, dict(zip(names, arrays, strict=True)), settings, numbered)

    recorder.defer_arrays(tag, build, list(parts.values()), when, len(settings))


def _triples(values: Any, what: str) -> Array:
    data = to_reals(values)
    if data.ndim not in (2, 3) or data.shape[-1] != 3:
        raise ValueError(f"{what} must have the shape (B, N, 3) or (N, 3), got {describe(values)}")
    return data[None] if data.ndim == 2 else data


def _json(config: Any) -> str:
    def plain(value: Any) -> Any:
        return dict(value) if hasattr(value, "items") else to_reals(value).tolist()

    try:
        settings = {} if config is None else dict(config)
        return json.dumps(settings, sort_keys=True, allow_nan=False, default=plain)
    except (TypeError, ValueError) as error:
        raise TypeError(f"config_dict must be a dict that JSON can hold: {error}") from None


def log_tensor(recorder: Recorder, tag: Any, tensor: Any, when: Stamp) -> None:
    check_event_size(value_count(tensor) * getattr(getattr(tensor, "dtype", None), "itemsize", 1))
    if is_tensor(tensor) and tensor.is_complex() and tensor.element_size() < 8:
        tensor = tensor.to(sys.modules["torch"].complex64)  # numpy has none as narrow.
    data = to_numpy(tensor)
    if data.dtype.name not in DTYPES:
        raise TypeError(f"expected numbers of up to 64 bits, got {describe(tensor)}")
    check_event_size(data.nbytes)
    tag = recorder.tag(tag, "tensor")

    def build(data: Array) -> Iterator[Summary]:
        yield plugin_summary(tag, "tensor", tensor_proto(data))

    recorder.defer_arrays(tag, build, [data], when)


def log_layout(recorder: Recorder, layout: Any) -> None:
    """TensorBoard shows a run's last layout only, so each one holds the earlier charts too."""
    for category, chart in layouts.charts(layout):
        same = chart.SerializeToString() if chart.title == "untitled" else chart.title
        recorder.charts[category, same] = category, chart
    summary = layouts.layout_summary(list(recorder.charts.values()))
    recorder.write(layouts.TAG, summary, stamp(None))


def log_onnx_graph(recorder: Recorder, model: Any) -> None:
    onnx = require("onnx", "onnx", "add_onnx_graph")
    if not isinstance(model, onnx.ModelProto):
        if not (isinstance(model, str | os.PathLike) or hasattr(model, "read")):
            raise TypeError(f"expected an ONNX model, its file or its path, got {describe(model)}")
        try:
            model = onnx.load(model, load_external_data=False)
        except (DecodeError, UnicodeDecodeError):
            raise ValueError(f"{model!r} does not hold an ONNX model") from None
    recorder.write("graph", graph_event(onnx_nodes(onnx, model.graph)), stamp(None))
