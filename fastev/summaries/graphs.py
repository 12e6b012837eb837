"""The Graphs dashboard. Slashes in a node's name nest it, and `name:1` is its second output."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Iterable, Sequence

from fastev._proto.graph_pb2 import GraphDef
from fastev._proto.wire_pb2 import Event
from fastev.inputs.arguments import tag_text, utf8

_PRODUCER = 22
_LONGEST_ATTRIBUTE = 200


@dataclasses.dataclass
class Node:
    name: str
    op: str
    inputs: Sequence[str] = ()
    shapes: Sequence[Sequence[int] | None] = ()  # One for each output. None and -1 are unknown.
    attributes: dict[str, str] = dataclasses.field(default_factory=dict)

    def output(self, index: int) -> str:
        return f"{self.name}:{index}" if index else self.name


class Names:
    """Gives each node and scope a name of its own."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._repeats: collections.Counter[str] = collections.Counter()

    def new(self, scope: str, label: str) -> str:
        part = re.sub(r"[/:^\x00-\x1f]", "_", tag_text(label)) or "_"
        name = first = f"{scope}/{part}" if scope else part
        while name in self._taken:
            self._repeats[first] += 1
            name = f"{first}_{self._repeats[first]}"
        self._taken.add(name)
        return name


def graph_event(nodes: Iterable[Node]) -> Event:
    graph = GraphDef(versions=GraphDef.Versions(producer=_PRODUCER))
    for node in nodes:
        proto = graph.node.add(name=node.name, op=node.op, input=node.inputs)
        if node.shapes:
            shapes = GraphDef.Shapes(shape=map(_shape, node.shapes))
            proto.attr.add(key="_output_shapes", value=GraphDef.Value(list=shapes))
        for key, text in node.attributes.items():
            brief = text if len(text) <= _LONGEST_ATTRIBUTE else text[:_LONGEST_ATTRIBUTE] + "..."
            proto.attr.add(key=key, value=GraphDef.Value(s=utf8(brief, key)))
    return Event(graph_def=graph.SerializeToString())


def _shape(sizes: Sequence[int] | None) -> GraphDef.Shape:
    dims = [GraphDef.Shape.Dim(size=size) for size in sizes or ()]
    return GraphDef.Shape(dim=dims, unknown_rank=sizes is None)
