"""The moments of an optimizer's step: when its gradients are final, and when it is over.

An optimizer's own hooks give both, with these exceptions.

- A closure makes the gradients only after the pre-hook, so it is wrapped.
- No hook fires for a step that `GradScaler` skips, and nothing else tells that from accumulation.
  So while a watcher is open, two methods of `GradScaler` are wrapped.
- Steps nest, in wrappers and in subclasses that call `super().step()`. The outermost counts.
- No hook fires when a step raises. The frames show that at the next step or forward pass.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from fastev.torch_internals import (
    first_arguments,
    loss_scale,
    scaling,
    unobserved,
    untraced,
)
from fastev.watching.error_boundary import ErrorBoundary
from fastev.watching.optimizers import Followed, outermost, wrapped_by
from fastev.watching.rounds import Rounds

_HOOKED_STEP = Optimizer.profile_hook_step(print).__code__


class Relayed(BaseException):
    """Carries an error of the user's own code through the guard, to the training loop."""


class Listener(Protocol):
    def begin(self) -> None:
        """A step of training is about to have its first `ready`."""

    def ready(self, optimizer: Optimizer | None) -> None:
        """The gradients that the optimizer is about to use are final."""

    def done(self, optimizer: Optimizer, last: bool) -> None:
        """It has stepped. If it is the `last` of its step of training, `end` follows."""

    def end(self) -> None:
        """The step is over, perhaps by an error at any point of it. This may be repeated."""


@dataclasses.dataclass(slots=True)
class _Call:
    followed: Followed
    thread: int
    counts: bool
    readied: bool = False


class Steps:
    """Tells a listener of each step of the optimizers that it follows, taken or skipped."""

    def __init__(self, listener: Listener, boundary: ErrorBoundary) -> None:
        self.followed: weakref.WeakKeyDictionary[Optimizer, Followed] = weakref.WeakKeyDictionary()
        self.count = 0
        """Of the steps of any optimizer, and those counted by hand."""
        self.consider: Callable[[Optimizer], object] = id
        """Is shown an optimizer that may be skipped before any hook has seen it."""
        self._listener, self._boundary = listener, boundary
        self.rounds = Rounds([])
        self._handles: weakref.WeakKeyDictionary[Optimizer, list[RemovableHandle]]
        self._handles = weakref.WeakKeyDictionary()
        self._open: list[_Call] = []
        self._scaler: torch.amp.GradScaler | None = None
        self.by_hand = False
        self._guard = untraced(self._guarded)  # An optimizer's step may be compiled.

    def start(self, named: list[Optimizer], by_hand: bool) -> None:
        self.by_hand = by_hand
        self.rounds = Rounds([self._follow(optimizer, set()) for optimizer in named])
        for optimizer in named:
            leaves = (leaf.optimizer() for leaf in self.followed[optimizer].leaves)
            if not any(one in self._handles for one in (optimizer, *leaves) if one):
                raise TypeError(
                    f"{type(optimizer).__name__} takes no hooks, since it has not called "
                    "Optimizer.__init__; leave optimizer= out, and call watcher.step() before it"
                )
        scaling.listen(self)

    def admit(self, optimizer: Optimizer, trainable: Iterable[int]) -> None:
        """Follow an optimizer that has been discovered."""
        self.rounds.admit(self._follow(optimizer, set()), trainable)

    def remove(self) -> None:
        for handles in list(self._handles.values()):
            for handle in handles:
                handle.remove()
        self._handles.clear()
        self._open.clear()
        scaling.stop(self)

    def step_by_hand(self) -> None:
        self._guard(self._whole_step)

    def is_stepping(self) -> bool:
        """Whether the optimizer that calls this is a part of one that is followed."""
        self.mend(but=1)
        return any(call.readied for call in self._open)

    def mend(self, but: int = 0) -> None:
        """End any step that has raised. The innermost `but` steps of this thread are new."""
        while self._open:
            last = self._open[-1]
            own = last.thread == threading.get_ident()
            running = list(first_arguments(_HOOKED_STEP, None if own else last.thread))[but * own :]
            optimizer = last.followed.optimizer()
            known = sum(call.followed is last.followed for call in self._open)
            if sum(args[0] is optimizer for args in running) >= known:
                return
            if last.counts:
                self.end()
            self._open.pop()

    def end(self) -> None:
        self.rounds.end()
        self._listener.end()

    def loss_scale(self) -> torch.Tensor | None:
        """That of the scaler in use, once one has been seen."""
        return None if self._scaler is None else loss_scale(self._scaler)

    def scaler_called(self, scaler: Any, optimizer: Any) -> Callable[[], None] | None:
        """Note the scaler, and return what counts its step if the optimizer's hooks do not."""
        if not (found := self._guard(self._scaled, scaler, optimizer)):
            return None
        return functools.partial(self._guard, self._count_skipped, found, self.count)

    def _follow(self, optimizer: Optimizer, around: set[Optimizer]) -> Followed:
        if (followed := self.followed.get(optimizer)) is None:
            around = around | {optimizer}
            inner = [self._follow(o, around) for o in wrapped_by(optimizer) if o not in around]
            followed = Followed(optimizer, inner)
            handles = self._handles.setdefault(optimizer, [])
            try:
                after = functools.partial(self._guard, self._after, followed)
                handles.append(optimizer.register_step_post_hook(after))
                before = functools.partial(self._guard, self._before, followed)
                handles.append(optimizer.register_step_pre_hook(before))
            except AttributeError:  # It has not called `Optimizer.__init__`.
                del self._handles[optimizer]
            self.followed[optimizer] = followed
        return followed

    def _guarded(self, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return unobserved(work, *args)
        except BaseException as error:
            self._open.clear()
            with self._boundary.logging("a step"):
                unobserved(self.end)
            if isinstance(error, Exception):
                self._boundary.failed("a step", error)
                return None
            if not isinstance(error, Relayed):
                raise
            theirs = error.args[0]
        raise theirs

    def _whole_step(self) -> None:
        self.count += 1
        self._listener.begin()
        self._listener.ready(None)
        self.end()

    def _before(
        self, followed: Followed, optimizer: Optimizer, args: Any = (), kwargs: Any = None
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if self.followed.get(optimizer) is not followed:  # A wrapper shares its tables of hooks.
            return None
        counts = True
        if self._open:
            self.mend(but=bool(args))
            counts = not any(followed.leaves <= call.followed.leaves for call in self._open)
        call = _Call(followed, threading.get_ident(), counts)
        self._open.append(call)
        if not counts:
            return None
        closure = args[1] if len(args) > 1 else kwargs and kwargs.get("closure")
        if not callable(closure) or isinstance(closure, nn.Module):
            self._announce(call)
            return None
        evaluate = _Closure(closure, functools.partial(self._guard, self._announce, call))
        if len(args) > 1:
            return (args[0], evaluate, *args[2:]), kwargs
        return args, {**kwargs, "closure": evaluate}

    def _announce(self, call: _Call) -> None:
        if call.readied or not self._open:
            return
        call.readied = True
        self.count += 1
        if self.rounds.stepped and self.rounds.ends_before(call.followed):
            self.rounds.end()
        if not self.rounds.stepped:
            self._listener.begin()
        self.rounds.add(call.followed)
        self._listener.ready(call.followed.optimizer())

    def _after(self, followed: Followed, optimizer: Optimizer, *_: object) -> None:
        if self.followed.get(optimizer) is not followed:
            return
        for depth in reversed(range(len(self._open))):  # It may have caught an inner one's error.
            if (call := self._open[depth]).followed is followed:
                if call.counts:
                    self._announce(call)
                    self._listener.done(optimizer, last := self.rounds.is_complete())
                    if last:
                        self.end()
                del self._open[depth:]
                return

    def _scaled(self, scaler: Any, given: Any) -> list[Optimizer]:
        optimizers = outermost(given)
        for optimizer in optimizers:
            self.consider(optimizer)
        found = [optimizer for optimizer in optimizers if optimizer in self.followed]
        if found or self.by_hand:
            self._scaler = scaler
        return found

    def _count_skipped(self, optimizers: list[Optimizer], count_before: int) -> None:
        if self.count == count_before:
            for optimizer in optimizers:
                self._before(self.followed[optimizer], optimizer)
                self._after(self.followed[optimizer], optimizer)


class _Closure:
    """A user's closure, with its attributes, that tells of each evaluation."""

    def __init__(self, closure: Callable[..., Any], evaluated: Callable[[], None]) -> None:
        self._closure, self._evaluated = closure, evaluated

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        loss = self._closure(*args, **kwargs)
        self._evaluated()
        return loss

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_closure"), name)
