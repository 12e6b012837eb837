"""The norm of each layer's output, in every training pass."""

from __future__ import annotations

import functools
import math
import weakref
from typing import Any

import torch
from torch import nn

from fastev.checks.pulse import Call
from fastev.inputs import nested
from fastev.inputs.arrays import has_memory, is_packed
from fastev.torch_internals import changes_of, recomputing
from fastev.watching.anatomy import Anatomy
from fastev.watching.attach import ShyHooks
from fastev.watching.error_boundary import ErrorBoundary
from fastev.watching.meter import Meter, Number, Unmeasured

MOST_CALLS = 4096
_PASSIVE = (nn.Identity, nn.Flatten, nn.Dropout)


class Outputs:
    """It does without the frames that `Passes` reads, which would cost more than the norms."""

    def __init__(self, root: nn.Module, meter: Meter, boundary: ErrorBoundary) -> None:
        self.hooks = ShyHooks()
        self.thorough = False
        """Whether the model's inputs are measured even if all else is finite."""
        self._given: Any = None
        self._root, self._meter, self._boundary = root, meter, boundary
        self._layout: list[tuple[str, nn.Module]] = []
        self._calls: list[Call] = []
        self._inputs: list[Number] = []
        self._inside = False  # Whether the model's own call is a training pass.
        self._last: tuple[Any, object, Any] = (None, None, None)  # A tensor, its changes, its norm.

    def attach(self, anatomy: Anatomy) -> None:
        layout = [(place.path, place.module) for place in anatomy.tree]
        if layout == self._layout:
            return
        self.detach()
        for name, place in anatomy.layers.items():
            if place.module is self._root:
                self.hooks.before(place, self._begin, with_kwargs=True)
                self.hooks.after(place, functools.partial(self._end, name))
            elif type(place.module) not in _PASSIVE:
                self.hooks.after(place, functools.partial(self._leave, name))
        self.hooks.settle()
        self._layout = layout

    def detach(self) -> None:
        self._layout = []
        self.hooks.remove()

    def is_training(self) -> bool:
        return self._inside or (self._root.training and torch.is_grad_enabled())

    def take(self) -> tuple[list[Call], list[Number]]:
        """The calls since the last time, and the norms of the model's inputs."""
        taken, self._given = (self._calls, self._inputs), None
        self._calls, self._inputs, self._inside, self._last = [], [], False, (None, None, None)
        return taken

    @property
    def count(self) -> int:
        return len(self._calls)

    def _begin(self, module: nn.Module, args: Any, kwargs: Any = None) -> None:
        self._inside = module.training and torch.is_grad_enabled() and not recomputing()
        if self._inside and len(self._calls) < MOST_CALLS:
            self._given = args, kwargs
            try:
                self.hooks.renew()
            except Exception as error:
                self._boundary.failed("the norms of the layers' outputs", error)

    def _end(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        given, self._given = self._given, None
        if self._inside:
            self._leave(name, module, args, output)
            if self.thorough or self._meter.in_doubt:
                self._measure_inputs(given)
        self._inside = False

    def _measure_inputs(self, given: Any) -> None:
        try:
            tensors = [one for _, one in nested.tensors(given) if _is_measurable(one)]
            self._inputs += map(self._meter.norm, tensors)
        except Unmeasured:
            pass
        except Exception as error:
            self._boundary.failed("the norms of the model's inputs", error)

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        training = self._inside or self.is_training()
        if not training or len(self._calls) >= MOST_CALLS or recomputing():
            return
        try:
            if not isinstance(output, torch.Tensor):
                output = _first(output)
            if output is None:
                return
            (last, changes, given), now = self._last, changes_of(output)
            last = last and last()
            if last is output and changes == now is not None:
                return
            norm: Number = self._meter.at_once(output)
            if not norm:
                if not _is_measurable(output):
                    return
                norm = self._meter.norm(output)
            if type(norm) is float and norm < math.inf:
                given = None
            elif (first := _first(args)) is None or not _is_measurable(first):
                given = 0.0 if args else None  # Such as the indices of an embedding.
            elif first is not last:
                given = None if first is output else self._meter.norm(first)
            self._calls.append(Call(name, output.numel(), norm, given))  # type: ignore[arg-type]
            self._last = weakref.ref(output), now, norm
        except Unmeasured:
            pass
        except Exception as error:
            self._boundary.failed(f"the norm of the output of {name}", error)


def _first(value: Any) -> torch.Tensor | None:
    return next((one for _, one in nested.tensors(value) if one.is_floating_point()), None)


def _is_measurable(tensor: torch.Tensor) -> bool:
    """Not inside a transform of `torch.func`, for one."""
    if not tensor.is_floating_point() or tensor.is_nested or not tensor.numel():
        return False
    return has_memory(tensor) or (is_packed(tensor) and hasattr(tensor, "to_local"))
