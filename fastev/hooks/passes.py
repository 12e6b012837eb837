"""Telling where a forward pass begins, and whether it is a training pass.

A pass is the outermost call of any of the model's modules, and it trains if the root is in training
mode and gradients are on as it begins. What happens inside, such as a backbone under `no_grad`,
does not matter.

Calling `module.forward(x)` fires none of that module's hooks, so its children each look outermost.
They are joined into one pass by a mark on the frame of that `forward`. The grad mode at its
beginning is unknown, so such a pass is in doubt until some child is entered with gradients on.

Only the frame tells two calls of `forward` from one call that loops. Holding it would keep its
tensors alive, its address is used again, and it takes no weak reference. A wrapper of `forward`
would miss a method that was bound earlier. So the mark goes in the frame's `f_trace`.
"""

from __future__ import annotations

import collections
import dataclasses
import inspect
import threading
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch import nn

from fastev.hooks.collectors import Collector
from fastev.torch_internals import callers, in_autograd_function


@dataclasses.dataclass
class Pass:
    training: bool
    in_doubt: bool = False
    held: Collector | None = None  # What it has produced while in doubt.
    calls: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)


class _Mark:
    """Each watcher's pass in a frame. It relays events to a debugger that was tracing the frame."""

    def __init__(self, tracer: Any) -> None:
        self.passes: dict[Passes, Pass] = {}
        self._tracer = tracer

    def __call__(self, frame: FrameType, event: str, arg: Any) -> _Mark:
        if self._tracer is not None:
            self._tracer = self._tracer(frame, event, arg) or self._tracer
        return self


class _Thread(threading.local):
    def __init__(self) -> None:
        self.inside: list[nn.Module] = []
        self.current = Pass(False)


class Passes:
    def __init__(self, root: nn.Module, modules: Iterable[nn.Module]) -> None:
        self._root = root
        self._modules = {id(module): module for module in modules}
        forwards = (
            inspect.unwrap(inspect.getattr_static(type(module), "forward"))
            for module in self._modules.values()
        )
        self._forwards = {getattr(forward, "__code__", None) for forward in forwards}
        self._thread = _Thread()

    @property
    def current(self) -> Pass:
        return self._thread.current

    @property
    def running(self) -> bool:
        return bool(self._thread.inside)

    def enter(self, module: nn.Module, args: tuple[Any, ...]) -> bool:
        """Note that a module is called, and return whether it is the outermost."""
        thread = self._thread
        if module is self._root:  # Ctrl-C ends a pass without `leave`.
            thread.inside.clear()
        outermost = not thread.inside
        if outermost:
            mode = self._root.training
            training = mode and _differentiated(args)
            mark = None if module is self._root else self._mark_enclosing_forward()
            if mark is None:
                thread.current = Pass(training)
            else:
                thread.current = mark.passes.setdefault(self, Pass(False, in_doubt=mode))
                if training:
                    thread.current.training, thread.current.in_doubt = True, False
        thread.inside.append(module)
        return outermost

    def leave(self, module: nn.Module) -> None:
        inside = self._thread.inside
        if inside and inside[-1] is module:
            inside.pop()

    def _mark_enclosing_forward(self) -> _Mark | None:
        """The mark of the outermost `forward` of the model that is running."""
        outermost = None
        for frame in callers():
            code = frame.f_code
            own = code in self._forwards and code.co_argcount
            if own and id(frame.f_locals.get(code.co_varnames[0])) in self._modules:
                outermost = frame
        if outermost is None:
            return None
        if not isinstance(outermost.f_trace, _Mark):
            outermost.f_trace = _Mark(outermost.f_trace)
        return outermost.f_trace


def _differentiated(args: tuple[Any, ...]) -> bool:
    if torch.is_grad_enabled():
        return True
    # Reentrant checkpointing runs inside an `autograd.Function`, where gradients are off.
    return in_autograd_function() and any(
        isinstance(a, torch.Tensor) and a.requires_grad for a in args
    )
