"""A model as the checks see it. It is worked out again now and then, not at every step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from fastev.checks.pulse import Part
from fastev.inputs.arrays import is_dtensor
from fastev.torch_internals import buffer_table, own_parameters
from fastev.watching.optimizers import tensors_of
from fastev.watching.selection import Place, layers, places
from fastev.watching.survey import Survey

_LARGEST_BUFFER = 1 << 16  # A larger one is a constant, such as a mask or a table of positions.
_TABLES = (nn.Embedding, nn.EmbeddingBag)


class Members(NamedTuple):
    """The model's parameters that an optimizer answers for."""

    names: Sequence[str]
    parameters: Sequence[nn.Parameter]
    copied: frozenset[str]  # Those that it may have copies of.
    masters: bool  # Whether the copies are wide enough to be masters of 16-bit parameters.
    size: int  # Of all its tensors.


class Anatomy:
    def __init__(self, model: nn.Module) -> None:
        self.tree = places(model)
        self.layers = layers(self.tree)
        self._survey = Survey(model, (), ())
        self.parameters = self._survey.all
        self.names = {id(parameter): name for name, parameter in self.parameters.items()}
        self.parts: dict[str, Part] = {}
        self.running: frozenset[str] = frozenset()
        self.is_sharded = any(map(is_dtensor, self.parameters.values()))
        self._buffers: list[tuple[str, Any, str]] = []
        self._members: dict[int, Members] = {}
        blocks = {place.path for place in self.layers.values()}
        for place in {id(place.module): place for place in reversed(self.tree)}.values():
            self._describe(place, blocks)
        self.parts = {name: self.parts[name] for name in self.parameters}
        self._buffers.reverse()
        self.has_buffers = bool(self._buffers)

    def members(self, optimizer: Optimizer | None, followed: Iterable[Optimizer]) -> Members | None:
        """None if its groups have changed since this was made."""
        groups = getattr(optimizer, "param_groups", ())
        count = sum([len(group["params"]) for group in groups])
        if (found := self._members.get(id(optimizer))) is None:
            found = self._members[id(optimizer)] = self._find(optimizer, followed, count)
        return found if found.size == count else None

    def knows(self, optimizer: Optimizer | None) -> bool:
        return id(optimizer) in self._members

    def buffers(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Looked up afresh, since a module may assign a new tensor to one."""
        for name, table, key in self._buffers:
            if (tensor := table.get(key)) is not None:
                yield name, tensor

    def _find(
        self, optimizer: Optimizer | None, followed: Iterable[Optimizer], count: int
    ) -> Members:
        if optimizer is None:
            return Members(
                list(self.parameters), list(self.parameters.values()), frozenset(), False, 0
            )
        names, copied = self._survey.stepped_by(optimizer, followed)
        foreign = (one for one in tensors_of(optimizer) if id(one) not in self.names)
        masters = bool(copied) and any(one.element_size() >= 4 for one in foreign)
        copies = frozenset(map(self.names.__getitem__, copied))
        return Members(names, [self.parameters[name] for name in names], copies, masters, count)

    def _describe(self, place: Place, blocks: set[str]) -> None:
        path, module, _ = place
        layer = next((one.path for one in place.lineage() if one.path in blocks), "")
        for parameter in own_parameters(module).values():
            if (name := self.names.get(id(parameter))) and parameter is not None:
                dtype = str(parameter.dtype).removeprefix("torch.")
                shape, is_table = tuple(parameter.shape), isinstance(module, _TABLES)
                trainable = parameter.requires_grad
                self.parts[name] = Part(
                    path or name, layer or name, shape, dtype, trainable, is_table
                )
        table = buffer_table(module)
        for key, tensor in reversed(list(table.items())):
            if _is_checked(tensor):
                self._buffers.append((name := f"{path}.{key}" if path else key, table, key))
                if module.training and hasattr(module, "track_running_stats"):
                    self.running |= {name}


def _is_checked(buffer: torch.Tensor | None) -> bool:
    if buffer is None or nn.parameter.is_lazy(buffer) or buffer.is_meta:
        return False
    return buffer.is_floating_point() and buffer.numel() <= _LARGEST_BUFFER
