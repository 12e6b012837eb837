"""Logging the histograms of a watcher's steps, of its `record` blocks, and of the final weights.

    pre_optim_step     forward passes     gradients_ready     post_optim_step     post_step
    weights            activations        gradients           updates             all is written

Ctrl-C may come anywhere: what is taken counts only once it is whole.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from fastev.checks.events import Step, Subscriber, Update
from fastev.checks.tags import LEARNING_RATE, Key
from fastev.inputs.arguments import stamp
from fastev.outlet import Outlet
from fastev.watching.error_boundary import ErrorBoundary
from fastev.watching.histograms.activations import Activations
from fastev.watching.histograms.collectors import Collector
from fastev.watching.histograms.parameters import Parameters
from fastev.watching.model_index import ModelIndex
from fastev.watching.omissions import Omissions
from fastev.watching.options import Options
from fastev.watching.schedule import Schedule
from fastev.watching.tag_conflicts import TagConflicts
from fastev.watching.tracer.wrappers import rates_of


@dataclasses.dataclass
class _Period:
    """What is logged under one step number: a training step, or a `record` block."""

    step: int
    folder: str
    collector: Collector
    begun: dict[int, Collector] = dataclasses.field(default_factory=dict)  # By optimizer's id.
    latest: dict[int, Collector] = dataclasses.field(default_factory=dict)  # Those that are whole.
    rates: dict[str, Any] = dataclasses.field(default_factory=dict)
    foreseen: bool = False  # Whether its passes were being collected.
    graded: bool = False


@dataclasses.dataclass(eq=False)
class Histograms(Subscriber):
    """`outlet` and `conflicts` are None on a rank that does not write."""

    options: Options
    index: ModelIndex
    schedule: Schedule
    new_collector: Callable[[], Collector]
    outlet: Outlet | None
    conflicts: TagConflicts | None
    omissions: Omissions
    boundary: ErrorBoundary
    doubt: Callable[[], None]  # Is called when a logged step has shown no pass.

    def __post_init__(self) -> None:
        options, index, boundary = self.options, self.index, self.boundary
        self.parameters = Parameters(options, index, boundary)
        self.activations = Activations(
            index, options.activations, boundary, self.new_collector, self._is_skipped
        )
        self.block: _Period | None = None
        self._current: _Period | None = None
        self._reporter = self.outlet.reporter(bool(options.weights)) if self.outlet else None
        self._groups: dict[int, int] = {}  # A group keeps its number in a new optimizer.
        self._charted = self._in_step = False

    def prepare(self) -> None:
        self.activations.restart(self._current is not None or self.schedule.foresees())

    def wants(self) -> int:
        return self.activations.wants(soon=self._in_step and self.schedule.foresees())

    def pre_step(self, step: Step) -> None:
        self._in_step = True
        if step.logged or self.block:
            self.parameters.choose()
        if step.logged:
            self._current = _Period(step.number, "", self.new_collector())

    def pre_optim_step(self, update: Update) -> None:
        for period in filter(None, (self._current, self.block)):
            period.begun[id(update.optimizer)] = collector = self.new_collector()
            self._take_weights(collector, update)

    def gradients_ready(self, update: Update) -> None:
        if self._current and (passes := self.activations.take()):
            self._current.collector.absorb(passes)
            self._current.foreseen = True
        for period in filter(None, (self._current, self.block)):
            self._take(period, update)

    def post_optim_step(self, update: Update) -> None:
        if self.options.updates:
            periods, key = filter(None, (self._current, self.block)), id(update.optimizer)
            takes = [period.latest[key] for period in periods if key in period.latest]
            updates = [self.new_collector() for _ in takes]
            self.parameters.take_updates(updates, update)
            for take, more in zip(takes, updates, strict=True):
                take.absorb(more)

    def post_step(self) -> None:
        period, self._current, self._in_step = self._current, None, False
        self.parameters.forget()
        if period is None:
            return
        seen = bool(period.collector.keys)
        self._publish(period)
        self.omissions.activations_wanted = bool(self.activations.selection)
        if period.latest:
            if not period.foreseen:
                self.omissions.unforeseen(period.step)
            elif not seen:
                self._explain_absence()
            self.omissions.note_gradients(period.graded)

    def drop_step(self) -> None:
        """The other ranks may never come to write it."""
        self._current = None

    def begin_block(self, step: int) -> None:
        self.parameters.choose()
        self.block = _Period(step, "eval/" * bool(self.schedule.every), self.new_collector())
        self.activations.block = self.block.collector

    def end_block(self, whole_model: Callable[[], Update], failed: bool) -> None:
        block, self.block, self.activations.block = self.block, None, None
        if block is None:
            return
        with self.boundary.logging(f"step {block.step}"):
            if not block.latest:
                self.parameters.choose()
                self._take(block, whole_model())
            elif not block.collector.keys:
                self._explain_absence()
        if not (failed and self.options.merges):
            self._publish(block)

    def log_final_weights(self, step: int) -> None:
        collector = self.new_collector()
        collector.is_final = True
        with self.boundary.logging("the final weights"):
            self.parameters.choose()
            self.parameters.take_rest(collector)
        self._write(collector, self.options.prefix, step)

    def _is_skipped(self) -> bool:
        return self._current is None and self.schedule.stalled()

    def _explain_absence(self) -> None:
        self.index.refresh()
        self.activations.explain_absence()
        self.doubt()

    def _take_weights(self, collector: Collector, update: Update) -> None:
        keep = self.options.updates and update.optimizer is not None
        self.parameters.take_weights(collector, update, keep)

    def _take(self, period: _Period, update: Update) -> None:
        key = id(update.optimizer)
        collector = period.begun.pop(key, None) or self.new_collector()
        with self.boundary.logging(f"step {period.step}"):
            if self.parameters.is_outdated():  # A closure has built a lazy layer.
                self.parameters.choose()
            self._take_weights(collector, update)
            for group, rate in rates_of(update.optimizer).items():
                now = rate.detach().clone() if isinstance(rate, torch.Tensor) else float(rate)
                number = self._groups.setdefault(group, len(self._groups))
                period.rates[f"{LEARNING_RATE}{number}"] = now
            period.graded |= any(grad is not None for grad in update.grads)
            self.parameters.take_grads(collector, update)
        period.latest.pop(key, None)
        period.latest[key] = collector

    def _publish(self, period: _Period) -> None:
        collector, prefix = period.collector, period.folder + self.options.prefix
        with self.boundary.logging(f"step {period.step}"):
            for take in _without_outdated(list(period.latest.values())):
                collector.absorb(take)
            if id(None) not in period.latest:
                self.parameters.take_rest(collector)
            self.omissions.note(collector.keys)
            if self.outlet and self.conflicts:
                self.conflicts.note(period.folder, period.step, collector.keys)
                if self.conflicts.is_first_watcher():
                    self.outlet.add_scalars(prefix, period.rates, period.step)
                    if collector.keys and not self._charted:
                        self._charted = True
                        self.outlet.add_charts(self.options.prefix)
        self._write(collector, prefix, period.step)

    def _write(self, collector: Collector, prefix: str, step: int) -> None:
        """Whatever has failed on this rank, the others expect it here."""
        with self.boundary.logging(f"step {step}"):
            report = functools.partial(self._reporter.report, prefix) if self._reporter else None
            collector.publish(report, stamp(step))


def _without_outdated(takes: list[Collector]) -> list[Collector]:
    """A later optimizer, or a step that is counted by hand, may have the same parameters."""
    kept, keys = [], set[Key]()
    for take in reversed(takes):
        if keys.isdisjoint(take.keys):
            kept.append(take)
            keys.update(take.keys)
    return kept[::-1]
