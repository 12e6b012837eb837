"""The graph that a traced or scripted model already holds. It needs no input."""

from __future__ import annotations

import re
import reprlib
from typing import Any

import torch

from fastev.summaries.graphs import Names, Node

_CONTAINERS = ("prim::ListConstruct", "prim::TupleConstruct", "prim::DictConstruct")
_MODULE = re.compile(r"([^.()]+)\(([^()]*)\)")  # As in "body(Sequential).0(Linear)".


def script_nodes(model: Any) -> list[Node]:
    code, graph = model.inlined_graph, _Graph(model)
    for value in code.inputs():
        if _is_module(value):
            graph.places[value.unique()] = ""
        else:
            graph.add("input", value.debugName().partition(".")[0], "Input", [], [value])
    graph.add_block(code)
    for edge in graph.edges_into(code.outputs(), "output"):
        graph.nodes.append(Node(graph.names.new("output", "output"), "Output", [edge]))
    return graph.nodes


class _Graph:
    """Only tensors have nodes. Any other value passes on the edges that it was made from."""

    def __init__(self, model: Any) -> None:
        self.nodes: list[Node] = []
        self.names = Names()
        self.places: dict[int, str] = {}  # Of modules and their attributes, by value.
        self._edges: dict[int, list[str]] = {}
        self._texts: dict[int, str] = {}  # Of constants.
        self._scopes: dict[tuple[str, str], str] = {}
        self._weights: dict[str, tuple[str, torch.Tensor]] = {}
        self._weight_nodes: dict[str, str] = {}
        if isinstance(model, torch.nn.Module):
            self._weights |= {name: ("Parameter", t) for name, t in model.named_parameters()}
            self._weights |= {name: ("Buffer", t) for name, t in model.named_buffers()}
        self.names.new("", "input")
        self.names.new("", "output")
        self._root = self.names.new("", getattr(model, "original_name", None) or model.name)

    def add_block(self, block: Any) -> None:
        for op in block.nodes():
            if op.kind() == "prim::GetAttr":
                outer = self.places.get(op.input().unique())
                self.places[op.output().unique()] = ".".join(filter(None, [outer, op.s("name")]))
            elif op.kind() == "prim::Constant" and not _has_tensors(op.output()):
                if op.output().type().kind() in ("IntType", "FloatType", "BoolType", "StringType"):
                    self._texts[op.output().unique()] = reprlib.repr(op.output().toIValue())
            else:
                self._add_op(op)

    def _add_op(self, op: Any) -> None:
        scope, outputs = self._scope(op), list(op.outputs())
        inputs = self.edges_into(op.inputs(), scope)
        texts = [self._texts[x.unique()] for x in op.inputs() if x.unique() in self._texts]
        for block in op.blocks():  # The branches of an `if`, or the body of a loop.
            self._edges |= {value.unique(): inputs for value in block.inputs()}
            self.add_block(block)
            inputs = [*dict.fromkeys(inputs + self.edges_into(block.outputs(), scope))]
        if op.kind() in _CONTAINERS or not any(map(_has_tensors, outputs)):
            self._edges |= {value.unique(): inputs for value in outputs}
            if op.kind() in _CONTAINERS and texts:
                self._texts[op.output().unique()] = f"[{', '.join(texts)}]"
        else:
            name = op.kind().partition("::")[2].strip("_")
            node = self.add(scope, name, name, inputs, outputs)
            if texts:
                node.attributes["arguments"] = ", ".join(texts)

    def add(self, scope: str, label: str, op: str, inputs: list[str], outputs: list[Any]) -> Node:
        kinds = [value.type() for value in outputs]
        shapes = [kind.sizes() if kind.kind() == "TensorType" else None for kind in kinds]
        self.nodes.append(node := Node(self.names.new(scope, label), op, inputs, shapes))
        self._edges |= {value.unique(): [node.output(i)] for i, value in enumerate(outputs)}
        return node

    def edges_into(self, values: Any, scope: str) -> list[str]:
        """A weight gets its node at its first use."""
        edges = []
        for value in values:
            place = self.places.get(value.unique())
            if place is None or not _has_tensors(value):
                edges += self._edges.get(value.unique(), [])
                continue
            if place not in self._weight_nodes:
                op, tensor = self._weights.get(place, ("Constant", None))
                name = self._weight_nodes[place] = self.names.new(scope, place.rpartition(".")[2])
                self.nodes.append(Node(name, op, [], [getattr(tensor, "shape", None)]))
            edges.append(self._weight_nodes[place])
        return [*dict.fromkeys(edges)]

    def _scope(self, op: Any) -> str:
        scope = self._root
        for name, kind in _MODULE.findall(op.getModuleHierarchy()):
            if not name.startswith("UNKNOWN_"):  # That is a function.
                if (scope, name) not in self._scopes:
                    self._scopes[scope, name] = self.names.new(scope, f"{kind}[{name}]")
                scope = self._scopes[scope, name]
        return scope


def _is_module(value: Any) -> bool:
    return bool(value.type().kind() == "ClassType")


def _has_tensors(value: Any) -> bool:
    return not _is_module(value) and "Tensor" in value.type().annotation_str
