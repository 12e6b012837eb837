"""Summaries that hold a tensor for a plugin."""

from __future__ import annotations

from collections.abc import Iterable

from fastev._proto.wire_pb2 import Summary, SummaryMetadata, TensorProto, TensorShapeProto


def shape_proto(shape: Iterable[int]) -> TensorShapeProto:
    return TensorShapeProto(dim=[TensorShapeProto.Dim(size=size) for size in shape])


def plugin_summary(
    tag: str, plugin: str, tensor: TensorProto | None, content: bytes = b""
) -> Summary:
    """Every value carries its metadata, so it shows whichever file or event a reader sees first."""
    data = SummaryMetadata.PluginData(plugin_name=plugin, content=content)
    value = Summary.Value(tag=tag, tensor=tensor, metadata=SummaryMetadata(plugin_data=data))
    return Summary(value=[value])
