"""A few values of each parameter, around a sampled step."""

from __future__ import annotations

import gc
import math
import weakref
from collections.abc import Callable, Iterable

import torch
from torch.optim import Optimizer

from fastev.checks.pulse import Change
from fastev.inputs.arrays import is_dtensor, is_plain, plain_tensor
from fastev.watching.anatomy import Anatomy, Members
from fastev.watching.meter import Meter, Number, Numbers, known
from fastev.watching.optimizers import tensors_of

VALUES = 256


class Custody:
    """Which parameters are in an optimizer. `known_ones` gives those that have been seen."""

    def __init__(self, known_ones: Callable[[], Iterable[Optimizer]]) -> None:
        self._known = known_ones
        self._others: weakref.WeakSet[Optimizer] | None = None

    def held(self) -> set[int]:
        return {id(tensor) for optimizer in self._known() for tensor in tensors_of(optimizer)}

    def held_elsewhere(self) -> set[int]:
        """By optimizers that have yet to step. The search is slow, so it is made once."""
        if self._others is None:
            found = (one for one in gc.get_objects() if issubclass(type(one), Optimizer))
            self._others = weakref.WeakSet(one for one in found if "param_groups" in vars(one))
        return {id(tensor) for optimizer in self._others for tensor in tensors_of(optimizer)}


class Sample:
    def __init__(self, anatomy: Anatomy, meter: Meter, custody: Custody, settled: bool) -> None:
        """Until the run has `settled`, optimizers that are yet to be seen are not searched for."""
        self._meter = meter
        named = {n: p for n, p in anatomy.parameters.items() if p.requires_grad}
        self._before = self._copies(named.items())
        self._after: dict[str, Numbers] = {}
        self._grads: dict[str, tuple[Numbers, Number]] = {}
        held = custody.held()
        self._held = {name for name, parameter in named.items() if id(parameter) in held}
        self._orphans = {n for n, p in named.items() if p.grad is not None and n not in self._held}
        if self._orphans:
            elsewhere = custody.held_elsewhere() if settled else set(map(id, named.values()))
            self._orphans = {name for name in self._orphans if id(named[name]) not in elsewhere}

    def before_step(self, members: Members, factor: Number) -> None:
        """The gradients are `factor` times too large."""
        for name, parameter in zip(members.names, members.parameters, strict=True):
            grad = parameter.grad
            if grad is not None and (values := spaced(grad, parameter)) is not None:
                self._grads[name] = self._meter.copy(values), factor
            if members.masters and parameter.element_size() < 4:
                self._held.add(name)

    def after_step(self, members: Members) -> None:
        pairs = zip(members.names, members.parameters, strict=True)
        self._after |= self._copies(pair for pair in pairs if pair[0] not in members.copied)

    def changes(self) -> dict[str, Change]:
        found = {}
        for name, before in self._before.items():
            values, factor = self._grads.get(name, (None, 1.0))
            grad = None if values is None else known(values) / (known(factor) or 1)
            after, custody = (
                known(self._after.get(name)),
                (name in self._held, name in self._orphans),
            )
            found[name] = Change.of(known(before), after, grad, *custody)
        return found

    def _copies(self, named: Iterable[tuple[str, torch.Tensor]]) -> dict[str, Numbers]:
        chosen = ((name, spaced(one, one)) for name, one in named if one.requires_grad)
        return {name: self._meter.copy(values) for name, values in chosen if values is not None}


def spaced(tensor: torch.Tensor, layout: torch.Tensor) -> torch.Tensor | None:
    """Values at the same places each time, with a stride that meets every row and column."""
    tensor = plain_tensor(tensor) if is_dtensor(tensor) else tensor.detach()
    if not (is_plain(tensor) and (size := tensor.numel())):
        return None
    if not layout.is_contiguous():
        tensor = tensor.permute(sorted(range(layout.dim()), key=layout.stride, reverse=True))
    stride = math.ceil(size / VALUES)
    while math.gcd(stride, size) > 1:
        stride += 1
    return tensor.reshape(-1)[::stride]
