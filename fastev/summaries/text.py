"""The Text dashboard."""

from __future__ import annotations

from fastev._proto.wire_pb2 import DT_STRING, Summary, TensorProto
from fastev.summaries.tensors import plugin_summary, shape_proto

SUFFIX = "/text_summary"


def text_summary(tag: str, markdown: bytes) -> Summary:
    tensor = TensorProto(dtype=DT_STRING, string_val=[markdown], tensor_shape=shape_proto([1]))
    return plugin_summary(tag, "text", tensor)
