"""Scalars as messages. Ordinary ones are encoded without any, in `events.records`."""

from __future__ import annotations

from fastev._proto.wire_pb2 import DT_DOUBLE, DT_FLOAT, Summary, TensorProto
from fastev.summaries.tensors import plugin_summary


def scalar_summary(tag: str, value: float) -> Summary:
    return Summary(value=[Summary.Value(tag=tag, simple_value=value)])


def float_tensor_summary(tag: str, value: float) -> Summary:
    return plugin_summary(tag, "scalars", TensorProto(dtype=DT_FLOAT, float_val=[value]))


def double_tensor_summary(tag: str, value: float) -> Summary:
    return plugin_summary(tag, "scalars", TensorProto(dtype=DT_DOUBLE, double_val=[value]))
