"""Watching the models of a program that has not asked for it.

    an optimizer is made       its models are looked for, and their modules get a tripwire
    one of those is called     with gradients on, the model is watched from that pass on
    a step is given a closure  the optimizer's models are watched, as the pass is inside the step
    a step is over             so are any that have slipped through, as compiled ones do

Waiting for the pass lets the program wrap its model, start its ranks and open its writer first.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from fastev.integrations._models import name_of, unwatched_models
from fastev.integrations._peft import default_weights, unwrapped
from fastev.outlet import Outlet, open_writers
from fastev.runtime.diagnostics import warn
from fastev.runtime.directories import script_dir
from fastev.torch_internals import joining_call, untraced, why_no_module_hooks
from fastev.watching.api import log_next_step, watch
from fastev.watching.distributed import ranks
from fastev.watching.error_boundary import ErrorBoundary
from fastev.watching.selection import fused_layer, places
from fastev.watching.tracer import discovery
from fastev.watching.tracer.hooks import Hooks, ModelHooks
from fastev.watching.tracer.wrappers import tensors_of
from fastev.writer import SummaryWriter

MOST_SEARCHES = 64
"""Each goes through all of the program's objects. A model takes two."""

_NOT_TRAINING = ("val", "test")


class _Parameters:
    """A set of them, by id. A weak reference would keep torch from swapping one, so each is known
    for as long as the module or optimizer that it came with."""

    def __init__(self) -> None:
        self._owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def __contains__(self, key: int) -> bool:
        return key in self._owners

    def add(self, owner: nn.Module | Optimizer) -> None:
        tensors = owner.parameters() if isinstance(owner, nn.Module) else tensors_of(owner)
        for tensor in tensors:
            self._owners.setdefault(id(tensor), owner)


class Scout:
    def __init__(self, every: int) -> None:
        self.runs: dict[str, list[str]] = {}
        """The directories that are written to, each with the prefixes that are in use there."""
        self.has_found = False
        self._every, self._boundary, self._lock = every, ErrorBoundary(), threading.RLock()
        self._searches = 0
        self._tripwires = ModelHooks()
        self._own: SummaryWriter | None = None
        # With how many groups each had at its last step.
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        # The parameters that have been looked for, and those that need nothing more.
        self._sought, self._done = _Parameters(), _Parameters()
        register_optimizer_step_post_hook(functools.partial(_call, untraced(self._stepped)))
        discovery.precede(self._stepping)

    def made(self, optimizer: Optimizer) -> None:
        with self._lock, self._boundary.logging(f"the model of {type(optimizer).__name__}"):
            self._optimizers[optimizer] = 0
            if any(key not in self._sought for key in self._held_by(optimizer)):
                self._search(lambda model: False)

    def _tripped(self, module: nn.Module, args: Any, kwargs: Any = None) -> None:
        if torch.is_grad_enabled() and self._tripwires.attached:
            with self._lock, self._boundary.logging(type(module).__name__):
                self._tripwires.remove()
                search = functools.partial(self._search, lambda model: module in model.modules())
                joining_call(module, args, kwargs or {}, search)

    def _stepping(self, optimizer: Optimizer, args: Any = (), kwargs: Any = None) -> None:
        if any(map(callable, [*args[1:2], kwargs and kwargs.get("closure")])):
            self._catch(optimizer, late=False)

    def _stepped(self, optimizer: Optimizer) -> None:
        self._catch(optimizer, late=True)

    def _catch(self, optimizer: Optimizer, late: bool) -> None:
        groups = len(getattr(optimizer, "param_groups", ()))
        if self._optimizers.get(optimizer) != groups:
            with self._lock, self._boundary.logging(f"the model of {type(optimizer).__name__}"):
                self._optimizers[optimizer] = groups
                if held := self._held_by(optimizer):
                    self._search(lambda m: any(id(p) in held for p in m.parameters()), late)
                    self._done.add(optimizer)

    def _held_by(self, *optimizers: Optimizer) -> dict[int, nn.Parameter]:
        tensors = (tensor for optimizer in optimizers for tensor in tensors_of(optimizer))
        return {
            id(p): p for p in tensors if isinstance(p, nn.Parameter) and id(p) not in self._done
        }

    def _search(self, is_due: Callable[[nn.Module], bool], late: bool = False) -> None:
        self._tripwires.remove()
        self._searches += 1
        if self._searches > MOST_SEARCHES:
            self._boundary.warn_once(
                f"--watch has looked for a new optimizer's model {MOST_SEARCHES} times, and looks "
                "no more; call fastev.watch on any later model"
            )
            return
        held = self._held_by(*self._optimizers)
        for optimizer in list(self._optimizers):
            self._sought.add(optimizer)
        models, watched = unwatched_models(held.keys())
        for module in watched:
            self._done.add(module)
        self.has_found |= bool(models or watched)
        for model in models:
            self._sought.add(model)
            if is_due(model):
                self._done.add(model)
                self._watch(model, late, alone=len(models) == 1)
            elif not why_no_module_hooks():
                for place in places(model):
                    if not isinstance(place.module, torch.jit.ScriptModule):
                        wire = place.module, fused_layer(place), Hooks.before, self._tripped
                        self._tripwires.add(*wire, with_kwargs=True)
        self._tripwires.settle()

    def _watch(self, model: nn.Module, late: bool, alone: bool) -> None:
        rank = dist.get_rank() if ranks.is_running() else int(os.environ.get("RANK", 0))
        if rank and not ranks.is_running():
            return
        writer = None if rank else self._writer()
        directory = Outlet(writer).root if writer else ""
        taken = self.runs.get(directory, [])
        prefix = "" if alone and not taken else _numbered(name_of(model), taken)
        watcher = watch(
            unwrapped(model),
            writer,
            optimizer="auto",
            every=self._every,
            step=1 if late else None,
            activations=False if late else None,
            weights=default_weights(model),
            prefix=prefix,
        )
        if late and writer:
            warn(
                f"--watch saw no forward pass of {prefix or 'the model'}, as happens under "
                "torch.compile, so it logs only weights and gradients, from step 1 on"
            )
        if late:
            log_next_step(watcher)
        self.runs[directory] = [*taken, prefix]

    def _writer(self) -> SummaryWriter:
        """The program's newest, unless that is named for evaluation and another is not."""
        theirs = [one for one in reversed(open_writers()) if one is not self._own]
        if theirs:
            return min(theirs, key=_is_for_evaluation)
        if self._own is None:
            self._own = SummaryWriter(script_dir())
        return self._own


def _call(stepped: Callable[[Optimizer], None], optimizer: Optimizer, *_: Any) -> None:
    stepped(optimizer)


def _is_for_evaluation(writer: SummaryWriter) -> bool:
    name = os.path.basename(Outlet(writer).root).lower()
    return "train" not in name and any(word in name for word in _NOT_TRAINING)


def _numbered(name: str, taken: list[str]) -> str:
    names = [name, *(f"{name}_{number + 2}" for number in range(len(taken)))]
    return next(one for one in names if one not in taken)
