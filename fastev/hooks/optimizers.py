"""The two moments of an optimizer step: when its gradients are final, and when it is over.

An optimizer's own hooks give both, except that a closure makes the gradients only after the
pre-hook, and that no hook fires for a step that `GradScaler` skips. Nothing else tells a skipped
step from gradient accumulation, so while a watcher is open two methods of `GradScaler` are wrapped.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from fastev.arrays import describe
from fastev.hooks.compiled import untraced


def checked_optimizers(given: Any) -> list[Optimizer]:
    if given is None:
        return []
    several = isinstance(given, Iterable) and not isinstance(given, str)
    found = [_unwrapped(one) for one in (given if several else [given])]
    for one in found:
        if not isinstance(one, Optimizer):
            raise TypeError(f"optimizer takes torch optimizers, got {describe(one)}")
    return list(dict.fromkeys(found))


def _unwrapped(optimizer: Any) -> Any:
    """The optimizer inside wrappers such as accelerate's and Lightning's."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        if inner is optimizer:
            break
        optimizer = inner
    return optimizer


class Steps:
    """Calls `ready` and then `done` once for each step of each optimizer, taken or skipped."""

    def __init__(
        self,
        optimizers: list[Optimizer],
        ready: Callable[[Optimizer], None],
        done: Callable[[Optimizer], None],
    ) -> None:
        self.scaler: GradScaler | None = None
        """The loss scaler that is in use, once one has been seen."""
        self._ready, self._done = ready, done
        self._counts = dict.fromkeys(optimizers, 0)
        # A subclass that calls `super().step()` fires each hook twice.
        self._begun: set[Optimizer] = set()
        self._readied: set[Optimizer] = set()
        self._handles = []
        if optimizers:  # Their steps may be compiled.
            before, after = untraced(self._before), untraced(self._after)
            self._closure_ran = untraced(self._announce)
            for optimizer in optimizers:
                self._handles.append(optimizer.register_step_pre_hook(before))
                self._handles.append(optimizer.register_step_post_hook(after))
        _listeners.add(self)
        _wrap_scaler()

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        _listeners.discard(self)
        if not _listeners:
            _unwrap_scaler()

    def _before(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        self._begun.add(optimizer)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._announce(optimizer)
            return None

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            self._closure_ran(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], evaluate, *args[2:]), kwargs
        return args, {**kwargs, "closure": evaluate}

    def _announce(self, optimizer: Optimizer) -> None:
        if optimizer in self._begun and optimizer not in self._readied:
            self._readied.add(optimizer)
            self._ready(optimizer)

    def _after(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer in self._begun:
            self._announce(optimizer)
            self._begun.remove(optimizer)
            self._readied.remove(optimizer)
            self._counts[optimizer] += 1
            self._done(optimizer)

    def saw_scaler(self, scaler: GradScaler, optimizer: Optimizer) -> int | None:
        """Note the scaler, and return how often the optimizer has stepped if it is one of ours."""
        if optimizer in self._counts or not self._counts:
            self.scaler = scaler
        return self._counts.get(optimizer)

    def count_if_skipped(self, optimizer: Optimizer, steps_before: int | None) -> None:
        if steps_before is not None and self._counts[optimizer] == steps_before:
            self._begun.add(optimizer)
            self._after(optimizer)


_listeners: weakref.WeakSet[Steps] = weakref.WeakSet()
_wrappers: dict[str, Any] = {}


def _wrap_scaler() -> None:
    for name in {"step", "unscale_"} - _wrappers.keys():
        _wrappers[name] = _observed(getattr(GradScaler, name), steps=name == "step")
        setattr(GradScaler, name, _wrappers[name])


def _unwrap_scaler() -> None:
    for name, wrapper in list(_wrappers.items()):
        if getattr(GradScaler, name) is wrapper:  # Or else someone has wrapped ours, which stays.
            setattr(GradScaler, name, _wrappers.pop(name).__wrapped__)


def _observed(method: Callable[..., Any], steps: bool) -> Callable[..., Any]:
    @functools.wraps(method)
    def observed(self: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.is_enabled():
            return method(self, optimizer, *args, **kwargs)
        inner = _unwrapped(optimizer)
        counts = [(listener, listener.saw_scaler(self, inner)) for listener in _listeners]
        result = method(self, optimizer, *args, **kwargs)
        if steps:
            for listener, count in counts:
                listener.count_if_skipped(inner, count)
        return result

    return observed
