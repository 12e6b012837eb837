"""Telling where a forward pass begins, and whether it is a training pass.

A pass is the outermost call of any of the model's modules, and it trains if the root is in training
mode and gradients are on as it begins. What happens inside, such as a backbone under `no_grad`,
does not matter.

Calling `module.forward(x)` fires none of that module's hooks, so its children each look outermost.
They are joined into one pass by a mark left in the frame of that `forward`. The grad mode at its
beginning is unknown, so such a pass is in doubt until some child is entered with gradients on.
"""

from __future__ import annotations

import collections
import dataclasses
import inspect
import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from fastev.hooks.sheet import Sheet
from fastev.torch_internals import callers, in_autograd_function


@dataclasses.dataclass
class Pass:
    training: bool
    in_doubt: bool = False
    held: Sheet | None = None  # What it has produced while in doubt.
    calls: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)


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
        self._mark = f"<fastev pass {id(self)}>"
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
            scope = None if module is self._root else self._enclosing_forward()
            if scope is None:
                thread.current = Pass(training)
            else:
                thread.current = scope.setdefault(self._mark, Pass(False, in_doubt=mode))
                if training:
                    thread.current.training, thread.current.in_doubt = True, False
        thread.inside.append(module)
        return outermost

    def leave(self, module: nn.Module) -> None:
        inside = self._thread.inside
        if inside and inside[-1] is module:
            inside.pop()

    def _enclosing_forward(self) -> dict[str, Any] | None:
        """The local variables of the outermost `forward` of the model that is running."""
        scope = None
        for frame in callers():
            code = frame.f_code
            own = code in self._forwards and code.co_argcount
            if own and id(frame.f_locals.get(code.co_varnames[0])) in self._modules:
                scope = frame.f_locals
        return scope


def _differentiated(args: tuple[Any, ...]) -> bool:
    if torch.is_grad_enabled():
        return True
    # Reentrant checkpointing runs inside an `autograd.Function`, where gradients are off.
    return in_autograd_function() and any(
        isinstance(a, torch.Tensor) and a.requires_grad for a in args
    )
