"""Hearing the torch functions that a model calls, such as `F.relu`, during its passes.

It takes a function mode, which changes no arithmetic with one exception: torch's attention layers
leave their fused path in eval() mode if any is on. So a pass that has such a layer goes unheard.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fastev.torch_internals import (
    any_compiled,
    callers,
    first_arguments,
    recomputing,
    remove_function_mode,
    unobserved,
    why_no_function_modes,
)
from fastev.watching.attach import ShyHooks
from fastev.watching.error_boundary import ErrorBoundary
from fastev.watching.selection import Place, entrances

Hear: TypeAlias = Callable[[Any, tuple[Any, ...], dict[str, Any], Any], None]
"""Is given a function, its arguments and its result."""

_CALL = inspect.unwrap(nn.Module.__call__).__code__
_FUSABLE = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


def spellings(*names: str) -> dict[Any, str]:
    """Each function, method and in-place form that has one of these names, with the name."""
    homes = torch, nn.functional, torch.Tensor, torch.special
    return {
        function: name
        for name in names
        for home in homes
        for spelling in (name, f"{name}_")
        if callable(function := getattr(home, spelling, None))
    }


class _Mode(TorchFunctionMode):
    def __init__(self, hear: Hear) -> None:
        self.hear: Hear | None = hear

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_dynamo_compiling() and self.hear:
            self.hear(func, args, kwargs or {}, result)
        return result


class _Thread(threading.local):
    mode: _Mode | None = None
    owner: nn.Module | None = None  # The outermost module that is being called.


class Tap:
    """`begins` is called as each outermost call does, and says whether to listen to it."""

    def __init__(
        self,
        hear: Hear,
        functions: Iterable[Any] | None,
        begins: Callable[[], bool],
        boundary: ErrorBoundary,
    ) -> None:
        self.hooks = ShyHooks()
        self._hear, self._begins, self._boundary = hear, begins, boundary
        self._functions = None if functions is None else frozenset(functions)
        self._thread = _Thread()
        self._places: dict[int, Place] = {}
        self._roots: list[Place] = []
        self._fusable: list[nn.Module] = []

    def attach(self, tree: list[Place]) -> None:
        self.detach()
        if reason := why_no_function_modes():
            self._boundary.warn_once(f"watch sees no functions, such as F.relu: {reason}")
            return
        self._places = {id(place.module): place for place in reversed(tree)}
        self._roots = tree[:1]
        fusable = [place for place in tree if isinstance(place.module, _FUSABLE)]
        self._fusable = [place.module for place in fusable]
        for place in {id(place.module): place for place in entrances(tree) + fusable}.values():
            self.hooks.before(place, self._enter)
            self.hooks.after(place, self._leave, always_call=True)
        self.hooks.settle()

    def detach(self) -> None:
        self.hooks.remove()
        self._stop()
        self._thread.owner = None

    def is_compiled(self) -> bool:
        """Whether a part of the model is, which a function mode would have compiled again."""
        return any_compiled(one for place in self._roots for one in place.module.modules())

    def caller(self) -> tuple[Place | None, nn.Module | None]:
        """The innermost running module of the model, and the innermost of any."""
        innermost = None
        for frame in callers():
            if frame.f_code.co_varnames[:1] == ("self",):
                one = frame.f_locals.get("self")
                if isinstance(one, nn.Module):
                    innermost = one if innermost is None else innermost
                    if id(one) in self._places:
                        return self._places[id(one)], innermost
        return None, innermost

    def _enter(self, module: nn.Module, args: Any) -> None:
        thread = self._thread
        try:
            if not self.hooks.attached:  # An earlier hook of this same call has removed them.
                return
            outer = first_arguments(_CALL)
            next(outer, None)
            if thread.owner is None or not any(one is thread.owner for one in outer):
                self._stop()  # No hook has told of a pass that Ctrl-C ended.
                thread.owner = module
                if not recomputing() and all(m.training for m in self._fusable) and self._begins():
                    self.hooks.renew()
                    thread.mode = _Mode(self._heard)
                    thread.mode.__enter__()  # type: ignore[no-untyped-call]
            elif isinstance(module, _FUSABLE) and not module.training:
                self._stop()
        except BaseException as error:
            self._stop()
            if not isinstance(error, Exception):
                raise
            self._boundary.failed("a pass's functions", error)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if module is self._thread.owner:
            self._stop()
            self._thread.owner = None

    def _stop(self) -> None:
        if mode := self._thread.mode:
            mode.hear = None
            remove_function_mode(mode)
            self._thread.mode = None

    def _heard(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        try:
            if self._functions is None or func in self._functions:
                unobserved(self._hear, func, args, kwargs, result)
        except Exception as error:
            self._boundary.failed(f"the result of {getattr(func, '__name__', func)}", error)
