"""Logging the steps and the `record` blocks of one watcher.

    forward passes          gradients are final             the optimizer has stepped
    activations       ->    weights and gradients     ->    updates; the step is written,
                                                            and hooks are set for the next

Between logged steps only the checks have hooks on the model. Ctrl-C may come anywhere: what is
taken counts only once it is whole, and `end` puts the rest in order.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from fastev.checks.tags import LOSS_SCALE, Key
from fastev.inputs.arguments import stamp
from fastev.outlet import Outlet
from fastev.torch_internals import unobserved
from fastev.watching.activations import Activations
from fastev.watching.checks import Checks
from fastev.watching.collectors import Collector
from fastev.watching.error_boundary import ErrorBoundary
from fastev.watching.herald import Audience, Herald
from fastev.watching.histories import History
from fastev.watching.lookout import Lookout, Stranger
from fastev.watching.optimizers import LearningRates
from fastev.watching.parameters import Parameters
from fastev.watching.schedule import Schedule
from fastev.watching.shortfall import Shortfall
from fastev.watching.steps import Relayed, Steps
from fastev.watching.wishes import Wishes
from fastev.writer import SummaryWriter

_FORESEEN_STEPS = 32
"""How many logged steps a run is taken to have, in judging whether loading a kernel pays."""

_SCALE = Key(LOSS_SCALE, "")


@dataclasses.dataclass
class _Period:
    """What is logged under one step number: a training step, or a `record` block."""

    step: int
    folder: str
    collector: Collector
    block: bool = False
    latest: dict[int, Collector] = dataclasses.field(default_factory=dict)  # By optimizer's id.
    rates: dict[str, Any] = dataclasses.field(default_factory=dict)
    foreseen: bool = False  # Whether its passes were being collected.
    graded: bool = False


class Observer:
    """`writer` is None on a rank that does not write."""

    def __init__(
        self,
        wishes: Wishes,
        schedule: Schedule,
        new_collector: Callable[[], Collector],
        boundary: ErrorBoundary,
        writer: SummaryWriter | None,
        collective: bool,
        kinds: frozenset[str],
        audience: Audience,
    ) -> None:
        self.wishes, self.boundary = wishes, boundary
        self.outlet = Outlet(writer) if writer else None
        self.block: _Period | None = None
        self.steps = Steps(self, boundary)
        self._writer = writer  # Kept alive, since it closes when it is collected.
        self._schedule, self._new_collector, self._collective = schedule, new_collector, collective
        self._reporter = self.outlet.reporter(bool(wishes.weights)) if self.outlet else None
        self._kinds, self._rates = kinds, LearningRates()
        self._history = History(wishes, writer, schedule.given, boundary) if writer else None
        self._parameters = Parameters(wishes, boundary)
        self._activations = Activations(
            wishes.model, wishes.activations, boundary, new_collector, self._pass_begins
        )
        self._lookout = Lookout(wishes.model, self.steps, boundary, self._stranger_steps)
        self.shortfall = Shortfall(
            wishes, schedule, self.steps, self._lookout, self._activations, boundary
        )
        self.herald = Herald(audience, self._history, boundary)
        self._checks: Checks | None = None
        if kinds:
            known = self._lookout.optimizers
            self._checks = Checks(wishes, kinds, self.steps, known, self.herald, boundary)
        self._current: _Period | None = None
        self._stopped = self._charted = False

    def start(self, optimizers: list[Optimizer], discovers: bool) -> None:
        self.steps.start(optimizers, by_hand=not (optimizers or discovers))
        self._lookout.start(discovers)
        if self._schedule.every:
            with self.boundary.logging("the model's parameters"):
                self._parameters.expect(_FORESEEN_STEPS)
        self._activations.restart(self._schedule.foresees())
        self._activations.refresh()
        self._check(Checks.start)

    def stop(self, patient: bool) -> None:
        """This may be repeated. If it is `patient`, it waits a little for other ranks' findings."""
        was_running, self._stopped = not self._stopped, True
        self._check(Checks.stop)
        self._lookout.stop()
        self.steps.remove()
        self._activations.close()
        unobserved(self._end_step)
        self._parameters.forget()
        self.shortfall.stop_probing()
        if was_running:
            self._check(Checks.conclude)
            self.herald.post()
            self.herald.collect(closing=True, patient=patient)
        if self._history:
            self._history.close()

    def insist(self) -> None:
        self._schedule.insists = True
        self._prepare()

    def explain(self) -> None:
        if self.outlet and not self.boundary.has_failed:
            with self.boundary.logging("all that was asked for"):
                self.shortfall.explain()

    def begin(self) -> None:
        self._end_step()
        self._parameters.forget()
        try:
            self.herald.deliver()
        except Exception as error:
            raise Relayed(error) from None
        if self._stopped:  # By the user's function.
            return
        try:
            step = self._schedule.advance()
        except Exception as error:  # From the user's callable.
            self.boundary.failed("a step whose number is unknown", error)
            return
        self._check(Checks.begin, self._schedule.last)
        if step is not None:
            self._current = _Period(step, "", self._new_collector())
        if not self._activations.attached and self._schedule.foresees():
            with self.boundary.logging("activations"):
                self._activations.stand_by()

    def ready(self, optimizer: Optimizer | None) -> None:
        if optimizer is not None and self._history:
            self._history.notice(optimizer)
        self._check(Checks.ready, optimizer)
        if current := self._current:
            if passes := self._activations.take():  # A closure may be evaluated again.
                current.collector.absorb(passes)
                current.foreseen = True
            self._take(current, optimizer)
        if block := self.block:
            self._take(block, optimizer)

    def done(self, optimizer: Optimizer, last: bool) -> None:
        self._check(Checks.done, optimizer)
        if self.wishes.updates and (self._current or self.block):
            with self.boundary.logging("updates"):
                periods = (p for p in (self._current, self.block) if p)
                takes = [p.latest[id(optimizer)] for p in periods if id(optimizer) in p.latest]
                updates = [self._new_collector() for _ in takes]
                self._parameters.take_updates(updates, optimizer)
                for take, more in zip(takes, updates, strict=True):
                    take.absorb(more)
        if not last:  # Each parameter may have an optimizer, so the model is walked only once.
            self._prepare(refresh=self.steps.rounds.taken == 1)

    def end(self) -> None:
        self._end_step()
        self._prepare()

    def begin_block(self, step: int) -> None:
        folder = "" if self._schedule.every is None else "eval/"
        self.block = _Period(step, folder, self._new_collector(), block=True)
        self._activations.block = self.block.collector
        self._activations.refresh()

    def end_block(self, failed: bool) -> None:
        block, self.block, self._activations.block = self.block, None, None
        if block is None:
            return
        with self.boundary.logging(f"step {block.step}"):
            self._activations.refresh()
            if not block.latest:
                unobserved(self._take, block, None)
            elif not block.collector.keys:
                self._activations.explain_absence()
        if not (failed and self._collective):
            unobserved(self._publish, block)

    def _pass_begins(self) -> bool:
        self.steps.mend()
        return not self._schedule.stalled()

    def _stranger_steps(self, optimizer: Optimizer, stranger: Stranger) -> None:
        if self.steps.by_hand and stranger.held and stranger.steps == 1 and self._history:
            self._history.notice(optimizer)
        if self.outlet and self.shortfall.is_deserted(optimizer, stranger):
            if not self._collective:
                self.steps.end()
            self._activations.restart(False)
            self._activations.refresh()
            self._check(Checks.stand_down)

    def _check(self, method: Callable[..., None], *args: object) -> None:
        if self._checks:
            try:
                method(self._checks, *args)
            except Exception as error:
                self.boundary.failed("a step's checks", error)

    def _prepare(self, refresh: bool = True) -> None:
        """Collect the coming passes if they may belong to a logged step."""
        if not self._stopped:
            self._check(Checks.prepare)
        if self.herald.wants_full_step:  # Ranks would have to agree on it.
            self.herald.wants_full_step, self._schedule.insists = False, not self._collective
        wanted = not self._stopped and (self._current is not None or self._schedule.foresees())
        if wanted or self._activations.attached:
            with self.boundary.logging("activations"):
                self._activations.restart(wanted)
                if refresh:
                    self._activations.refresh()

    def _end_step(self) -> None:
        self._check(Checks.end)
        period, self._current = self._current, None
        if period is None:
            return
        seen = bool(period.collector.keys)
        self._publish(period)
        if period.latest:
            if not period.foreseen:
                self.shortfall.unforeseen(period.step)
            elif not seen:
                self._activations.explain_absence()
            self.shortfall.note_gradients(period.graded)

    def _take(self, period: _Period, optimizer: Optimizer | None) -> None:
        collector = self._new_collector()
        with self.boundary.logging(f"step {period.step}"):
            if (scale := self.steps.loss_scale()) is not None:
                collector.add([(_SCALE, scale)])
            if optimizer is not None:
                period.rates |= self._rates.of(optimizer)
            period.graded |= self._parameters.take(collector, optimizer, self.steps.followed)
        period.latest.pop(id(optimizer), None)
        period.latest[id(optimizer)] = collector

    def _publish(self, period: _Period) -> None:
        if self._stopped and self._collective:
            return
        with self.boundary.logging(f"step {period.step}"):
            for collector in _without_outdated(list(period.latest.values())):
                period.collector.absorb(collector)
            if id(None) not in period.latest:
                self._parameters.take_rest(period.collector)
            self.shortfall.note(period.collector.keys)
            if self._history:
                self._history.note(period.folder, period.step, period.collector.keys)
            self._write_beside(period)
            self.herald.post()
        # Whatever has failed on this rank, the others expect it here.
        with self.boundary.logging(f"step {period.step}"):
            report = None
            if self._reporter:
                prefix = period.folder + self.wishes.prefix
                # The checks do not see evaluation, so a block keeps the alarm until they give one.
                told = any(one.kind == "nonfinite" for one in self.herald.findings)
                alarm = not self._kinds or (
                    "nonfinite" in self._kinds and period.block and not told
                )
                report = functools.partial(self._reporter.report, prefix, period.step, alarm=alarm)
            period.collector.publish(report, stamp(period.step))
            self.herald.collect()

    def _write_beside(self, period: _Period) -> None:
        if self.outlet and self._history and self._history.speaks():
            self.outlet.add_scalars(period.folder + self.wishes.prefix, period.rates, period.step)
            if period.collector.keys and not self._charted:
                self._charted = True
                self.outlet.add_charts(self.wishes.prefix)


def _without_outdated(takes: list[Collector]) -> list[Collector]:
    """In a block, a later optimizer may have stepped the parameters of an earlier one."""
    kept, keys = [], set[Key]()
    for take in reversed(takes):
        if keys.isdisjoint(take.keys):
            kept.append(take)
            keys.update(take.keys)
            keys.discard(_SCALE)
    return kept[::-1]
