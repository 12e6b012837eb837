"""The Mesh dashboard. A mesh is up to three tensors, each under a tag of its own."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fastev._proto.plugins_pb2 import MeshPluginData
from fastev._proto.wire_pb2 import Summary
from fastev.inputs.arrays import Array
from fastev.summaries.tensors import plugin_summary, tensor_proto


def part_tag(tag: str, part: str, numbered: bool) -> str:
    """torch names the parts, and tensorboardX numbers them."""
    return f"{tag}_{MeshPluginData.ContentType.Value(part) if numbered else part}"


def mesh_summary(tag: str, parts: Mapping[str, Array], json_config: str, numbered: bool) -> Summary:
    """`parts` has the key "VERTEX", and may have "FACE" and "COLOR"."""
    components = sum(1 << MeshPluginData.ContentType.Value(part) for part in parts)
    summary = Summary()
    for part, data in parts.items():
        about = MeshPluginData(
            name=tag,
            content_type=part,
            json_config=json_config,
            shape=data.shape,
            components=components,
        )
        tensor = tensor_proto(data.astype(np.float32))
        summary.MergeFrom(
            plugin_summary(part_tag(tag, part, numbered), "mesh", tensor, about.SerializeToString())
        )
    return summary
