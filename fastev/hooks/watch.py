"""`fastev.watch`.

    forward passes          gradients are final             the optimizer has stepped
    activations       ->    weights and gradients     ->    updates; the step is written,
                                                            and hooks are set for the next

Between logged steps only the optimizer has hooks, so those steps cost the same for any model.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from fastev.arguments import stamp, step_number, utf8
from fastev.arrays import describe
from fastev.health.tags import LOSS_SCALE, Key
from fastev.hooks import ranks
from fastev.hooks.activations import Activations
from fastev.hooks.collectors import Collector, LocalCollector, NullCollector
from fastev.hooks.error_boundary import ErrorBoundary
from fastev.hooks.optimizers import Steps, checked_optimizers
from fastev.hooks.parameters import Parameters
from fastev.hooks.schedule import Schedule
from fastev.hooks.selection import Selection, checked_model, pick_modules, places, selectors
from fastev.hooks.shards import SharedCollector
from fastev.outlet import Outlet, Reporter
from fastev.torch_internals import require_version
from fastev.writer import SummaryWriter

_FORESEEN_STEPS = 32
"""How many logged steps a run is taken to have, in judging whether loading a kernel pays."""


def watch(
    model: nn.Module,
    writer: SummaryWriter | None,
    *,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    every: int | None = 100,
    step: int | Callable[[], int] | None = None,
    weights: Selection = True,
    grads: Selection = True,
    activations: Selection | None = None,
    updates: bool = False,
    prefix: str = "",
    distributed: bool | dist.ProcessGroup | None = None,
) -> Watcher:
    """Log a model's weights, gradients and activations while it trains.

    A selection is a bool, a module class, a name or glob, or a tuple of these.

    Args:
        writer: May be None on ranks other than 0.
        optimizer: One or several, whose steps are counted. Without one, call `step()` on the
            result after each backward pass.
        every: Log steps 0, `every`, 2 * `every` and so on. With None, only `record` logs.
        step: The number of the first step, or a callable that gives the current one.
        weights: The parameters whose values are logged, as they are before the step.
        grads: The parameters whose gradients are logged: accumulated, unscaled and clipped.
        activations: The modules whose outputs are logged. True picks every activation module or,
            if there is none, the blocks and layers. So does None, unless the model is compiled.
        updates: Also log what each step adds to the weights, and its ratio to them.
        prefix: Begins every tag, to keep two models apart.
        distributed: Whether all ranks, or those of a process group, merge their values. Each of
            them must then call `watch`. By default they do if the model holds DTensors.
    """
    require_version("watch")
    model = checked_model(model)
    if writer is not None and not isinstance(writer, SummaryWriter):
        raise TypeError(f"writer must be a fastev.SummaryWriter, got {describe(writer)}")
    optimizers = checked_optimizers(optimizer)
    if updates and not optimizers:
        raise ValueError("updates=True needs optimizer=, to see the weights after each step")
    prefix = utf8(prefix, "prefix").decode().rstrip("/")
    schedule = Schedule(every, step)
    shown = selectors(weights, "weights")
    parameters = Parameters(model, optimizers, shown, selectors(grads, "grads"), updates)
    modules = None if activations is None else selectors(activations, "activations")
    if modules:
        pick_modules(places(model), modules, "activations")

    boundary = ErrorBoundary()
    group = ranks.chosen_group(model, distributed)
    rank = dist.get_rank(group) if ranks.is_running() else 0
    if writer is None and rank == 0:
        raise TypeError("writer may be None only on ranks other than 0")
    outlet = Outlet(writer) if writer and not (group and rank) else None
    new_collector: Callable[[], Collector]
    if group:
        new_collector = functools.partial(
            SharedCollector, boundary, ranks.meet(model, group), outlet
        )
    elif outlet:
        new_collector = functools.partial(LocalCollector, boundary, outlet)
    else:  # There is nowhere to write and nobody to send to.
        new_collector = functools.partial(NullCollector, boundary)
        schedule, modules = Schedule(None, None), ()
    if schedule.every:
        with boundary.logging("the model's parameters"):
            parameters.expect(_FORESEEN_STEPS)
    outputs = Activations(model, modules, boundary, new_collector, schedule.stalled)
    reporter = outlet.reporter(bool(shown)) if outlet else None
    output = _Output(writer, reporter, prefix and prefix + "/", group is not None)
    return Watcher(optimizers, schedule, parameters, outputs, new_collector, output, boundary)


@dataclasses.dataclass
class _Output:
    writer: SummaryWriter | None  # Kept alive, since it closes when it is collected.
    reporter: Reporter | None
    prefix: str
    collective: bool


@dataclasses.dataclass
class _Period:
    """What is logged under one step number: a training step, or a `record` block."""

    step: int
    folder: str
    collector: Collector
    latest: dict[Optimizer | None, Collector] = dataclasses.field(default_factory=dict)
    awaits_activations: bool = False


class Watcher:
    """What `fastev.watch` returns. As a context manager it closes at the end of the block."""

    def __init__(
        self,
        optimizers: list[Optimizer],
        schedule: Schedule,
        parameters: Parameters,
        activations: Activations,
        new_collector: Callable[[], Collector],
        output: _Output,
        boundary: ErrorBoundary,
    ) -> None:
        self._optimizers, self._schedule = optimizers, schedule
        self._parameters, self._activations = parameters, activations
        self._new_collector, self._output, self._boundary = new_collector, output, boundary
        self._stepped: set[Optimizer | None] = set()
        self._current: _Period | None = None
        self._block: _Period | None = None
        self._closed = False
        self._prepare()
        self._steps = Steps(optimizers, self._ready, self._done)

    def __enter__(self) -> Watcher:
        return self

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is None, so that a model which holds its watcher can still be saved."""
        return type(None), ()

    def step(self) -> None:
        """Count a step, when `watch` has no optimizer. Call it once the gradients are final."""
        if self._optimizers:
            raise RuntimeError("this watcher counts its optimizer's steps; do not call step()")
        if not self._closed:
            self._ready(None)
            self._done(None)

    @contextlib.contextmanager
    def record(self, step: int) -> Iterator[None]:
        """Log once, at `step`, for all that runs in the block, evaluation included.

        Weights and gradients are those of the block's last optimizer step or, if it has none,
        those at its end. Unless `every` is None, the tags go under `eval/`.
        """
        if self._closed or self._block:
            raise RuntimeError("record needs a watcher that is open and not already recording")
        folder = "" if self._schedule.every is None else "eval/"
        block = self._block = _Period(step_number(step), folder, self._new_collector())
        self._activations.collect(self._activations.training, block.collector)
        failed = True
        try:
            yield
            failed = False
        finally:
            self._block = None
            with self._boundary.logging(f"step {block.step}"):
                self._activations.collect(self._activations.training, None)
                if not block.latest:
                    self._take(block, None)
                elif not block.collector.keys:
                    self._activations.explain_absence()
            if not (failed and self._output.collective):
                self._publish(block)

    def close(self) -> None:
        """Remove every hook. The writer stays open."""
        if self._closed:
            return
        self._closed = True
        self._steps.remove()
        self._activations.close()
        self._end_step()

    def _ready(self, optimizer: Optimizer | None) -> None:
        if optimizer in self._stepped:  # The other optimizers sat the last step out.
            self._end_step()
        if not self._stepped:
            self._begin_step()
        self._stepped.add(optimizer)
        if current := self._current:
            with self._boundary.logging(f"step {current.step}"):
                if passes := self._activations.training:
                    current.awaits_activations = True
                    current.collector.absorb(passes)
                    self._activations.training = None  # A closure may be evaluated again.
                self._take(current, optimizer)
        if block := self._block:
            with self._boundary.logging(f"step {block.step}"):
                self._take(block, optimizer)

    def _done(self, optimizer: Optimizer | None) -> None:
        if optimizer is not None and (self._current or self._block):
            with self._boundary.logging("updates"):
                periods = [period for period in (self._current, self._block) if period]
                collectors = [p.latest[optimizer] for p in periods if optimizer in p.latest]
                self._parameters.take_updates(collectors, optimizer)
        was_logged = self._current is not None
        if len(self._stepped) >= len(self._optimizers):
            self._end_step()
        if was_logged or self._activations.training or self._schedule.foresees():
            with self._boundary.logging("activations"):
                self._prepare()

    def _prepare(self) -> None:
        """Collect the coming passes if they may belong to a logged step."""
        wanted = self._current is not None or self._schedule.foresees()
        block = self._block.collector if self._block else None
        self._activations.collect(self._new_collector() if wanted else None, block)

    def _begin_step(self) -> None:
        try:
            step = self._schedule.advance()
        except Exception as error:  # From the user's callable.
            self._boundary.failed("a step whose number is unknown", error)
            return
        if step is not None:
            self._current = _Period(step, "", self._new_collector())

    def _end_step(self) -> None:
        period, self._current = self._current, None
        self._stepped.clear()
        if period:
            if period.awaits_activations and not period.collector.keys:
                self._activations.explain_absence()
            self._publish(period)

    def _take(self, period: _Period, optimizer: Optimizer | None) -> None:
        collector = period.latest[optimizer] = self._new_collector()
        if (scale := self._steps.loss_scale()) is not None:
            collector.add([(Key(LOSS_SCALE, ""), scale)])
        self._parameters.take(collector, optimizer)

    def _publish(self, period: _Period) -> None:
        output = self._output
        if self._closed and output.collective:
            return
        with self._boundary.logging(f"step {period.step}"):
            for collector in period.latest.values():
                period.collector.absorb(collector)
            if None not in period.latest:
                self._parameters.take_rest(period.collector)
        # Whatever has failed on this rank, the others expect it here.
        with self._boundary.logging(f"step {period.step}"):
            report = None
            if output.reporter:
                prefix = period.folder + output.prefix
                report = functools.partial(output.reporter.report, prefix, period.step)
            period.collector.publish(report, stamp(period.step))
