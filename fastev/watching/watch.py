"""`fastev.watch`, and the `Watcher` that it returns. `observer` does the logging."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Literal

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from fastev.checks.findings import Finding
from fastev.checks.judge import chosen_kinds
from fastev.inputs.arguments import step_number, utf8
from fastev.inputs.arrays import describe
from fastev.outlet import Outlet
from fastev.torch_internals import companions, require_version
from fastev.watching import ranks
from fastev.watching.collectors import Collector, LocalCollector, NullCollector
from fastev.watching.error_boundary import ErrorBoundary
from fastev.watching.herald import Audience
from fastev.watching.mailbox import Mailbox
from fastev.watching.observer import Observer
from fastev.watching.optimizers import checked_optimizers
from fastev.watching.schedule import Schedule
from fastev.watching.selection import Selection, checked_model, selectors
from fastev.watching.shards import SharedCollector
from fastev.watching.wishes import Wishes
from fastev.writer import SummaryWriter

_open: weakref.WeakSet[Watcher] = weakref.WeakSet()


def watch(
    model: nn.Module,
    writer: SummaryWriter | None,
    *,
    optimizer: Optimizer | Iterable[Optimizer] | Literal["auto"] | None = None,
    every: int | None = 100,
    step: int | Callable[[], int] | None = None,
    weights: Selection = True,
    grads: Selection = True,
    activations: Selection | None = None,
    updates: bool = False,
    prefix: str = "",
    distributed: bool | dist.ProcessGroup | None = None,
    checks: bool | Collection[str] = True,
    on_finding: Callable[[Finding], object] | None = None,
) -> Watcher:
    """Log a model's weights, gradients and activations while it trains, and say what goes wrong.

    A selection is a bool, a module class, a name or glob, a function of a name and its parameter or
    module, or a tuple of these. The new watcher replaces one with the same model, prefix and
    selections that writes to the same run.

    Args:
        writer: May be None on ranks other than 0.
        optimizer: One or several, whose steps are counted, or "auto" for whichever step the
            model's parameters. With None, call `step()` on the result after each backward pass.
        every: Log steps 0, `every`, 2 * `every` and so on. With None, only `record` logs.
        step: The number of the first step, or a callable that gives the current one.
        weights: The parameters whose values are logged, as they are before the step.
        grads: The parameters whose gradients are logged: accumulated, unscaled and clipped.
        activations: The modules whose outputs are logged. True picks the activation modules and
            functions, the blocks and the model. So does None, unless the model is compiled.
        updates: Also log what each step adds to the weights, and its ratio to them.
        prefix: Begins every tag, to keep two models apart.
        distributed: Whether all ranks, or those of a process group, merge their values. Each of
            them must then call `watch`. By default they do if the model holds DTensors.
        checks: Whether every step is checked for faults, or the kinds of finding to look for.
        on_finding: Is called with each `Finding`, as the next step begins. What it raises reaches
            the training loop.
    """
    require_version("watch")
    model = checked_model(model)
    if writer is not None and not isinstance(writer, SummaryWriter):
        raise TypeError(f"writer must be a fastev.SummaryWriter, got {describe(writer)}")
    optimizers, discovers = checked_optimizers(optimizer), isinstance(optimizer, str)
    if updates and not (optimizers or discovers):
        raise ValueError("updates=True needs optimizer=, to see the weights after each step")
    if not (on_finding is None or callable(on_finding)):
        raise TypeError(f"on_finding takes a function, got {describe(on_finding)}")
    schedule, kinds = Schedule(every, step), chosen_kinds(checks)
    wishes = Wishes.checked(
        model,
        selectors(weights, "weights"),
        selectors(grads, "grads"),
        None if activations is None else selectors(activations, "activations"),
        updates,
        utf8(prefix, "prefix").decode().rstrip("/"),
    )

    boundary = ErrorBoundary()
    group = ranks.chosen_group(model, distributed)
    rank = dist.get_rank(group) if ranks.is_running() else 0
    if writer is None and rank == 0:
        raise TypeError("writer may be None only on ranks other than 0")
    if group and rank:
        writer = None
    outlet = Outlet(writer) if writer else None
    old = [one for one in companions(wishes.root) if one._yields_to(wishes, outlet, group)]
    new_collector: Callable[[], Collector]
    mailbox = None
    if group:
        met = ranks.meet(model, group)
        mailbox = Mailbox(met) if kinds and met.store else None
        new_collector = functools.partial(SharedCollector, boundary, met, outlet)
        chosen = ranks.gathered_objects(met.host_group, [one._turn for one in old])[0]
        old = [one for one in old if one._turn in chosen]  # Rank 0 alone knows the writers.
    elif outlet:
        new_collector = functools.partial(LocalCollector, boundary, outlet)
    else:  # There is nowhere to write and nobody to send to.
        new_collector = functools.partial(NullCollector, boundary)
        schedule, wishes = Schedule(None, step), wishes._replace(activations=())

    several = ranks.is_running() and dist.get_world_size() > 1
    own_rank = dist.get_rank() if several else None
    audience = Audience(outlet, wishes.prefix, own_rank, mailbox, on_finding)
    observer = Observer(
        wishes, schedule, new_collector, boundary, writer, group is not None, kinds, audience
    )
    watcher = Watcher(observer, group)
    try:
        observer.start(optimizers, discovers)
        for one in old:
            one._replaced = True
            one._close(explain=False)
        _open.add(watcher)
        companions(wishes.root).append(watcher)
    except BaseException:
        watcher._close(explain=False)
        raise
    return watcher


class Watcher:
    """What `fastev.watch` returns. As a context manager it closes at the end of the block.

    Until it is closed it lives as long as its model, which it does not keep alive.
    """

    def __init__(self, observer: Observer, group: dist.ProcessGroup | None) -> None:
        self._observer, self._group = observer, group
        self._closed = self._replaced = self._at_exit = False
        self._pid = os.getpid()
        alike = [one._turn for one in companions(observer.wishes.root) if one._group is group]
        self._turn: int = max(alike, default=0) + 1  # The same on each rank of the group.

    def __enter__(self) -> Watcher:
        return self

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        self._close(explain=exc_type is None)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is None, so that a model which holds its watcher can still be saved."""
        return type(None), ()

    def __del__(self) -> None:
        if not (self._closed or sys.is_finalizing()) and self._has_seen_training():
            self._observer.explain()

    @property
    def findings(self) -> list[Finding]:
        """What the checks have found so far. It is complete once the watcher is closed."""
        return list(self._observer.herald.findings)

    def step(self) -> None:
        """Count a step, when `watch` has no optimizer. Call it once the gradients are final."""
        if not self._observer.steps.by_hand:
            raise RuntimeError("this watcher counts its optimizer's steps; do not call step()")
        if not (self._is_replaced() or self._closed):
            self._observer.steps.step_by_hand()

    @contextlib.contextmanager
    def record(self, step: int) -> Iterator[None]:
        """Log once, at `step`, for all that runs in the block, evaluation included.

        Weights and gradients are those of the block's last optimizer step or, if it has none,
        those at its end. Unless `every` is None, the tags go under `eval/`.
        """
        if self._is_replaced():
            yield
            return
        if self._closed or self._observer.block:
            raise RuntimeError("record needs a watcher that is open and not already recording")
        number, failed = step_number(step), True
        try:
            self._observer.begin_block(number)
            yield
            failed = False
        finally:
            self._observer.end_block(failed)

    def close(self) -> None:
        """Remove every hook, and say if less was logged than asked for. The writer stays open."""
        self._close(explain=sys.exc_info()[0] is None)

    def _close(self, explain: bool) -> None:
        was_open, self._closed = not self._closed, True
        self._observer.stop(patient=explain)  # Again, if Ctrl-C has cut it short.
        if self in (beside := companions(self._observer.wishes.root)):
            beside.remove(self)
        if was_open and explain:
            self._observer.explain()
            if not self._at_exit:
                self._observer.herald.deliver()

    def _yields_to(
        self, wishes: Wishes, outlet: Outlet | None, group: dist.ProcessGroup | None
    ) -> bool:
        own = self._observer.outlet
        same_run = not (own and outlet) or own.root == outlet.root or own.is_closed()
        return same_run and self._group is group and self._observer.wishes.same_tags(wishes)

    def _is_replaced(self) -> bool:
        if self._replaced:
            self._observer.boundary.warn_once(
                "this watcher logs nothing, since a later call of watch with the same model and "
                "selections has replaced it; use that one, or give each a prefix="
            )
        return self._replaced

    def _has_seen_training(self) -> bool:
        return self._pid == os.getpid() and self._observer.shortfall.has_seen_training()


def log_next_step(watcher: Watcher) -> None:
    """Whatever its number, for a training that begins at another step than 0."""
    watcher._observer.insist()


@atexit.register
def _close_all() -> None:
    """A step may still wait for an optimizer that sat it out."""
    crashed = hasattr(sys, "last_value")
    for watcher in list(_open):
        if watcher._pid == os.getpid():
            watcher._at_exit = True
            watcher._close(explain=watcher._has_seen_training() and not crashed)
