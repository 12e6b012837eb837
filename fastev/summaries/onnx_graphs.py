"""An ONNX graph as nodes for the Graphs dashboard. A node is named after its first output."""

from __future__ import annotations

import re
from typing import Any

from fastev.summaries.graphs import Node


def onnx_nodes(onnx: Any, graph: Any) -> list[Node]:
    known = {
        value.name: _shape(value) for value in [*graph.input, *graph.value_info, *graph.output]
    }
    known |= {weight.name: tuple(weight.dims) for weight in graph.initializer}
    ops = dict.fromkeys((value.name for value in graph.input), "Input")
    ops |= dict.fromkeys((weight.name for weight in graph.initializer), "Parameter")
    steps: list[tuple[str, Any, Any, Any]] = [(op, [], [name], []) for name, op in ops.items()]
    steps += [(n.op_type, n.input, n.output, n.attribute) for n in graph.node if any(n.output)]

    nodes: dict[str, Node] = {}
    sources: dict[str, str] = {}

    def add(label: str, op: str, inputs: Any, outputs: Any) -> Node:
        name = re.sub(r"[:^]", "_", "/".join(filter(None, label.split("/")))) or "_"
        while name in nodes:
            name += "_"
        edges = [sources[value] for value in inputs if value in sources]
        nodes[name] = Node(name, op, edges, [known.get(value) for value in outputs])
        return nodes[name]

    for op, inputs, outputs, attributes in steps:
        node = add(next(filter(None, outputs)), op, inputs, outputs)
        node.attributes = {each.name: _text(onnx, each) for each in attributes}
        sources |= {value: node.output(index) for index, value in enumerate(outputs) if value}
    for value in graph.output:
        add(f"outputs/{value.name}", "Output", [value.name], [value.name])
    return list(nodes.values())


def _shape(value: Any) -> tuple[int, ...] | None:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return tuple(dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim)


def _text(onnx: Any, attribute: Any) -> str:
    value = onnx.helper.get_attribute_value(attribute)
    if hasattr(value, "DESCRIPTOR"):  # A whole tensor or sub-graph.
        return f"{value.DESCRIPTOR.name} {list(getattr(value, 'dims', ())) or ''}".strip()
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
