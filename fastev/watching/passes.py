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

No hook fires when Ctrl-C ends a call, so the frames also tell which calls are still running.
"""

from __future__ import annotations

import collections
import dataclasses
import inspect
import threading
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch import nn

from fastev.checks.tags import Key
from fastev.torch_internals import callers, first_arguments, in_autograd_function
from fastev.watching.collectors import Collector

_CALL = inspect.unwrap(nn.Module.__call__).__code__


@dataclasses.dataclass(eq=False)
class Pass:
    training: bool
    in_doubt: bool = False
    marked: bool = False  # Whether it began at a `forward`, so that its end is not seen.
    unfinished: bool = False  # Whether an outermost call of it has yet to return.
    held: Collector | None = None  # What it has produced.
    # By id: each tensor in `held`, how often it had been changed, and its key.
    counted: dict[int, tuple[weakref.ref[torch.Tensor], object, Key]] = dataclasses.field(
        default_factory=dict
    )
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
    def __init__(self) -> None:
        self._thread = _Thread()

    def cover(self, root: nn.Module, modules: Iterable[nn.Module]) -> None:
        """Set the modules whose calls are reported."""
        self._root = root
        self._modules = {id(module): module for module in modules}
        forwards = (
            inspect.unwrap(inspect.getattr_static(type(module), "forward"))
            for module in self._modules.values()
        )
        self._forwards = {getattr(forward, "__code__", None) for forward in forwards}

    @property
    def current(self) -> Pass:
        return self._thread.current

    def is_sound(self, one: Pass) -> bool:
        """Whether the pass has returned or this thread is in it, so that no error has ended it."""
        if not one.unfinished:
            return True
        inside = self._thread.inside
        running = first_arguments(_CALL)
        return one is self.current and bool(inside) and any(m is inside[0] for m in running)

    def enter(self, module: nn.Module, args: tuple[Any, ...]) -> bool:
        """Note that a module is called, and return whether it is the outermost."""
        thread = self._thread
        while thread.inside and not self._encloses(thread.inside[-1], module):
            thread.inside.pop()
        outermost = not thread.inside
        if outermost:
            mode = self._root.training
            training = mode and _differentiated(args)
            mark = None if module is self._root else self._mark_enclosing_forward()
            if mark is None:
                thread.current = Pass(training)
            else:
                thread.current = mark.passes.setdefault(self, Pass(False, mode, marked=True))
                if training:
                    thread.current.training, thread.current.in_doubt = True, False
            thread.current.unfinished = True
        thread.inside.append(module)
        return outermost

    def leave(self, module: nn.Module) -> bool:
        """Note that a module has returned, and return whether it was the outermost."""
        inside = self._thread.inside
        for depth in reversed(range(len(inside))):  # It may have caught a child's error.
            if inside[depth] is module:
                del inside[depth:]
                return not depth
        return False

    def _encloses(self, outer: nn.Module, module: nn.Module) -> bool:
        """Whether a call of `outer` is running around this call of `module`."""
        if module is self._root:
            return False
        running = first_arguments(_CALL)
        return next(running, None) is not module or any(one is outer for one in running)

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
