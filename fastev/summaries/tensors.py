"""Summaries that hold a tensor for a plugin."""

from __future__ import annotations

from collections.abc import Iterable

from fastev._proto.wire_pb2 import Summary, SummaryMetadata, TensorProto, TensorShapeProto
from fastev.inputs.arrays import Array

DTYPES = {
    **{f"{sign}int{n}": f"DT_{sign.upper()}INT{n}" for sign in ("", "u") for n in (8, 16, 32, 64)},
    "bool": "DT_BOOL",
    "float16": "DT_HALF",
    "float32": "DT_FLOAT",
    "float64": "DT_DOUBLE",
    "complex64": "DT_COMPLEX64",
    "complex128": "DT_COMPLEX128",
}
"""The wire's name for each of numpy's dtypes that it has."""


def shape_proto(shape: Iterable[int]) -> TensorShapeProto:
    return TensorShapeProto(dim=[TensorShapeProto.Dim(size=size) for size in shape])


def tensor_proto(data: Array) -> TensorProto:
    content = data.astype(data.dtype.newbyteorder("<"), copy=False).tobytes()
    shape = shape_proto(data.shape)
    return TensorProto(dtype=DTYPES[data.dtype.name], tensor_shape=shape, tensor_content=content)


def plugin_summary(
    tag: str, plugin: str, tensor: TensorProto | None, content: bytes = b""
) -> Summary:
    """Every value carries its metadata, so it shows whichever file or event a reader sees first."""
    data = SummaryMetadata.PluginData(plugin_name=plugin, content=content)
    value = Summary.Value(tag=tag, tensor=tensor, metadata=SummaryMetadata(plugin_data=data))
    return Summary(value=[value])
