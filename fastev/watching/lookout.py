"""Noticing the optimizers that a watcher was not given: to follow them, or to say what is lost.

All watchers share one of torch's global hooks. It is removed when the last one closes and never by
the garbage collector, which could run while torch goes through those hooks.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from fastev.torch_internals import untraced
from fastev.watching.error_boundary import ErrorBoundary
from fastev.watching.optimizers import outermost, tensors_of, wrapped_by
from fastev.watching.steps import Steps


@dataclasses.dataclass(slots=True)
class Stranger:
    """An optimizer that is not followed."""

    held: frozenset[int] = frozenset()  # Which of the model's parameters it holds.
    wraps: bool = False  # Whether its steps are those of one that is followed.
    groups: int = -1
    steps: int = 0
    walk: int = -1  # The walk of the model that was current at its last step.


class Lookout:
    """Follows the optimizers of the model's parameters if it `discovers`, and reports the rest."""

    def __init__(
        self,
        model: nn.Module,
        steps: Steps,
        boundary: ErrorBoundary,
        report: Callable[[Optimizer, Stranger], None],
    ) -> None:
        self.discovers = False
        self._model, self._steps, self._boundary, self._report = model, steps, boundary, report
        self._strangers: weakref.WeakKeyDictionary[Optimizer, Stranger]
        self._strangers = weakref.WeakKeyDictionary()
        self._trainable: dict[int, bool] | None = None
        self._walk = self._walked_at = 0

    def start(self, discovers: bool) -> None:
        global _discovering
        if discovers:
            self.discovers, self._steps.consider = True, self._consider
        _lookouts[id(self)] = self
        _discovering |= self.discovers
        _register()

    def stop(self) -> None:
        global _discovering
        _lookouts.pop(id(self), None)
        _discovering = any(lookout.discovers for lookout in _lookouts.values())
        while _handles and not (_lookouts or _earlier):
            _handles.pop().remove()

    def optimizers(self) -> list[Optimizer]:
        """All that have been named or have stepped."""
        return [*self._steps.followed, *self._strangers]

    def is_followed_elsewhere(self, optimizer: Optimizer) -> bool:
        return any(one.discovers or optimizer in one._steps.followed for one in _lookouts.values())

    def hear(self, optimizer: Optimizer) -> None:
        try:
            if optimizer not in self._steps.followed and not self._steps.is_stepping():
                stranger = self._consider(optimizer)
                if not stranger.wraps:
                    stranger.steps += 1
                    self._report(optimizer, stranger)
        except Exception as error:
            self._boundary.failed(f"the steps of {type(optimizer).__name__}", error)

    def _consider(self, optimizer: Optimizer) -> Stranger:
        """Parameters may be added or replaced, so look again at ever longer intervals."""
        if (stranger := self._strangers.get(optimizer)) is None:
            stranger = self._strangers[optimizer] = Stranger()
        if stranger.walk == self._walk or self._walked_at != self._steps.rounds.ended:
            self._trainable, self._walked_at = None, self._steps.rounds.ended
            self._walk += 1
        groups = len(getattr(optimizer, "param_groups", ()))
        due = groups != stranger.groups or not stranger.steps & (stranger.steps - 1)
        if due and not stranger.wraps:
            trainable = self._parameters()
            held = frozenset(filter(trainable.__contains__, map(id, tensors_of(optimizer))))
            if held and self.discovers:
                for one in outermost(optimizer):
                    self._steps.admit(one, filter(trainable.get, trainable))
            family = (optimizer, *outermost(optimizer), *wrapped_by(optimizer))
            stranger.wraps = any(one in self._steps.followed for one in family)
            stranger.held, stranger.groups = held, groups
        stranger.walk = self._walk
        return stranger

    def _parameters(self) -> dict[int, bool]:
        """One walk serves until some optimizer steps again, for each parameter may have its own."""
        if self._trainable is None:
            self._trainable = {id(p): p.requires_grad for p in self._model.parameters()}
        return self._trainable


_lookouts = weakref.WeakValueDictionary[int, Lookout]()  # Quicker to go through than a `WeakSet`.
_handles: list[RemovableHandle] = []
_discovering = False
_earlier: list[Callable[..., None]] = []


def precede(hook: Callable[..., None]) -> None:
    """Add a global pre-hook for good. Unlike one of torch's, it may start a watcher."""
    _earlier.append(hook)
    _register()


def _register() -> None:
    if not _handles:
        hook = functools.partial(_hook, untraced(_tell))
        _handles.append(register_optimizer_step_pre_hook(hook))


def _hook(tell: Callable[..., None], optimizer: Optimizer, *arguments: Any) -> None:
    """Telling breaks the graph of a compiled step, which only discovery is worth."""
    if _discovering or _earlier or not torch.compiler.is_dynamo_compiling():
        tell(optimizer, *arguments)


def _tell(optimizer: Optimizer, *arguments: Any) -> None:
    for hook in _earlier:
        hook(optimizer, *arguments)
    for reference in _lookouts.valuerefs():
        if lookout := reference():
            lookout.hear(optimizer)
