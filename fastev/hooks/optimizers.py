"""The two moments of an optimizer step: when its gradients are final, and when it is over.

An optimizer's own hooks give both, except that a closure makes the gradients only after the
pre-hook, and that no hook fires for a step that `GradScaler` skips. Nothing else tells a skipped
step from gradient accumulation, so while a watcher is open two methods of `GradScaler` are wrapped.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from fastev.arrays import describe
from fastev.torch_internals import listen_to_scalers, loss_scale, stop_listening, untraced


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
        self._scaler: torch.amp.GradScaler | None = None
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
        listen_to_scalers(self)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        stop_listening(self)

    def loss_scale(self) -> torch.Tensor | None:
        """That of the scaler in use, once one has been seen."""
        return None if self._scaler is None else loss_scale(self._scaler)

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

    def scaler_called(self, scaler: Any, optimizer: Any) -> Callable[[], None] | None:
        """Note the scaler, and return what counts its step if the optimizer's hooks do not."""
        optimizer = _unwrapped(optimizer)
        count = self._counts.get(optimizer)
        if count is not None or not self._counts:
            self._scaler = scaler
        return None if count is None else functools.partial(self._count_skipped, optimizer, count)

    def _count_skipped(self, optimizer: Optimizer, steps_before: int) -> None:
        if self._counts[optimizer] == steps_before:
            self._begun.add(optimizer)
            self._after(optimizer)
