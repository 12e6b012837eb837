"""Logging scalars."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from fastev.arguments import Stamp
from fastev.arrays import to_float
from fastev.diagnostics import naming
from fastev.events.pipeline import Job
from fastev.recording.recorder import Recorder
from fastev.summaries.scalars import double_tensor_summary, float_tensor_summary


def log_scalars(recorder: Recorder, scalars: Iterable[tuple[str, Any, Any]], stamp: Stamp) -> None:
    """Log (run, tag, value) triples: all of them, or none if one is bad."""
    step, wall_time = stamp
    checked = []
    for run, tag, value in scalars:
        with naming(tag):
            number = to_float(value)
            checked.append((recorder.scalar_series(tag, run), number, step, wall_time))
    pipeline = recorder.pipeline
    pipeline.queue.extend(checked)
    if len(pipeline.queue) > pipeline.attention:
        pipeline.attend()


def log_tensor_scalar(recorder: Recorder, tag: Any, value: Any, stamp: Stamp, double: bool) -> None:
    """Log a scalar in torch's `new_style`."""
    with naming(tag):
        number = to_float(value)
        tag = recorder.tag(tag, "scalar")
    if double:
        recorder.warn_once("TensorBoard shows double_precision scalars only with --load_fast=false")
    encode = double_tensor_summary if double else float_tensor_summary
    recorder.pipeline.submit(Job(tag, lambda: [encode(tag, number)], *stamp, scalars=True))
