"""One watcher's parts, put together.

torch --> tracer --> events --+--> histograms ---------------------------------> the writer
                              +--> measurements --> records --> checks --> findings, coverage
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from fastev.checks.events import Step, Subscriber, Update
from fastev.checks.runner import Runner
from fastev.checks.step_record import StepRecord
from fastev.outlet import Outlet
from fastev.torch_internals import unobserved, why_no_backward
from fastev.watching.announcer import Announcer
from fastev.watching.distributed import ranks
from fastev.watching.distributed.mailbox import Mailbox
from fastev.watching.distributed.shards import SharedCollector
from fastev.watching.error_boundary import ErrorBoundary
from fastev.watching.histograms.collectors import Collector, LocalCollector
from fastev.watching.histograms.logger import Histograms
from fastev.watching.measurements import Measurements
from fastev.watching.meter import Meter
from fastev.watching.model_index import ModelIndex
from fastev.watching.omissions import Omissions
from fastev.watching.options import Options
from fastev.watching.schedule import Schedule
from fastev.watching.step_scalars import StepScalars
from fastev.watching.tag_conflicts import TagConflicts
from fastev.watching.tracer.tracer import Relayed, Tracer
from fastev.writer import SummaryWriter

_FORESEEN_STEPS = 32
"""How many logged steps a run is taken to have, in judging whether loading a kernel pays."""
_COVERAGE_STEPS = 256
"""Coverage is stored at each logged step, and at least this often."""


class Session(Subscriber):
    """`writer` is None on a rank that does not write. The ranks of `group` merge their values."""

    def __init__(
        self,
        options: Options,
        index: ModelIndex,
        schedule: Schedule,
        writer: SummaryWriter | None,
        group: ranks.Ranks | None,
    ) -> None:
        self.options, self.index, self.schedule = options, index, schedule
        self.writer = writer  # Kept alive, since it closes when it is collected.
        self.outlet = outlet = Outlet(writer) if writer else None
        self.boundary = boundary = ErrorBoundary()
        self.tracer = tracer = Tracer(index, boundary, self._next_step)
        self.omissions = Omissions(options, index, schedule, tracer, boundary)
        self._conflicts = None
        if writer:
            self._conflicts = TagConflicts(index, writer, options.prefix, schedule.given, boundary)
        new_collector: Callable[[], Collector] = functools.partial(Collector, boundary)
        if group:
            new_collector = functools.partial(SharedCollector, boundary, group, outlet)
        elif outlet:
            new_collector = functools.partial(LocalCollector, boundary, outlet)
        self.histograms = Histograms(
            *(options, index, schedule, new_collector, outlet, self._conflicts),
            *(self.omissions, boundary, tracer.forward.doubt),
        )
        self._runner = Runner(options.kinds)
        self._mailbox = Mailbox(group) if group and group.store else None
        self.announcer = Announcer(
            self._runner, outlet, options.prefix[:-1], ranks.own_rank(), self._mailbox
        )
        self.announcer.on_finding = options.on_finding
        if self._conflicts:
            self.announcer.is_first_watcher = self._conflicts.is_first_watcher
        self._scalars = StepScalars(index, self.announcer, boundary)
        self._measurements = Measurements(index, Meter(), tracer.events, self._runner, self._check)
        self._step: Step | None = None
        self._finished = False

    def start(self, optimizers: list[Optimizer], discovers: bool) -> None:
        subscribers = [self._measurements, self, self.histograms, self.histograms.activations]
        self.tracer.events.subscribe([*subscribers, *[self.omissions] * bool(self.outlet)])
        if reason := why_no_backward():
            self.boundary.warn_once(f"watch logs no loss: {reason}")
        with self.boundary.logging("the model's parameters"):
            self.index.refresh()
            if self.schedule.every:
                self.histograms.parameters.expect(_FORESEEN_STEPS)
        self.tracer.start(optimizers, discovers)

    def step_by_hand(self) -> None:
        """At the first, a watcher that was following optimizers begins again."""
        steps = self.tracer.steps
        if not self.tracer.optimizers.by_hand:
            self.tracer.count_by_hand()
            if steps.ended:
                self.tracer.guard(steps.end)
                self.schedule.restart()
                self._scalars.last_step = -float("inf")
                if self._conflicts:
                    self._conflicts.restart()
        self.tracer.guard(self.tracer.optimizers.step_by_hand)

    def insist(self) -> None:
        self.schedule.insists = True
        self.tracer.refresh()

    def begin_block(self, step: int) -> None:
        self.histograms.begin_block(step)
        self._measurements.evaluation = step if self.options.kinds else None
        self.tracer.refresh(prepare=False)

    def end_block(self, failed: bool) -> None:
        with self.boundary.logging("the checks of a block"):
            self._measurements.end_evaluation()
        self._measurements.evaluation = None
        unobserved(self.histograms.end_block, self.tracer.optimizers.whole_model, failed)
        self.tracer.refresh(prepare=False)

    def stop(self, failed: bool, final: bool = True, everywhere: bool = True) -> None:
        """This may be repeated. With `final`, it logs the weights. See also `Tracer.stop`."""
        self.tracer.stop(everywhere)
        if self.options.merges:
            self.histograms.drop_step()
        unobserved(self.tracer.steps.end)
        if not self._finished:
            self._finished = True
            with self.boundary.logging("the last steps"):
                unobserved(self._finish, failed, final, everywhere)
        if self._conflicts:
            self._conflicts.close()

    def explain(self) -> None:
        if self.outlet and not self.boundary.has_failed:
            with self.boundary.logging("all that was asked for"):
                self.omissions.explain()

    def pre_optim_step(self, update: Update) -> None:
        if self._conflicts and update.optimizer is not None:
            self._conflicts.notice(update.optimizer)

    def other_optim_step(self, optimizer: Any, other: Any) -> None:
        if self._conflicts and self.tracer.optimizers.by_hand and other.held and other.steps == 1:
            self._conflicts.notice(optimizer)

    def post_step(self) -> None:
        step, self._step = self._step, None
        if step and (step.logged or not self.tracer.steps.ended % _COVERAGE_STEPS):
            self.announcer.store_coverage(step.number)
            self._scalars.post()
            self._receive(self._mailbox.collect() if self._mailbox else [])

    def _next_step(self) -> Step | None:
        try:
            self.announcer.deliver()
        except Exception as error:
            raise Relayed(error) from None
        if self.tracer.stopped:  # By the user's function.
            return None
        try:
            logged = self.schedule.advance() is not None
        except Exception as error:  # From the user's callable.
            self.boundary.failed("a step whose number is unknown", error)
            return None
        assert self.schedule.last is not None
        self._step = Step(self.schedule.last, logged)
        return self._step

    def _check(self, record: StepRecord) -> None:
        found = self._runner.see(record)
        for finding in found:
            self.announcer.announce(finding)
        if not record.evaluation:
            self._scalars.note(record)
            if self._runner.incident and self._scalars.write_recent(reported=bool(found)):
                self.schedule.insists = not self.options.merges  # Ranks would have to agree on it.

    def _finish(self, failed: bool, final: bool, patient: bool) -> None:
        self._measurements.finish()
        for finding in self._runner.conclude():
            self.announcer.announce(finding)
        last, mailbox = self.schedule.last, self._mailbox
        if last is None and final:
            self._runner.skip(None, self.omissions.why_no_steps()[1])
        self.announcer.store_coverage(last or 0)
        self._scalars.post()
        patient &= not failed
        final &= bool(last is not None and self.schedule.every and self.options.weights)
        if final and (not self.options.merges or (patient and mailbox and mailbox.all_close())):
            self.histograms.log_final_weights((last or 0) + 1)
        self._receive(mailbox.close(patient) if mailbox else [])

    def _receive(self, messages: list[dict[str, Any]]) -> None:
        for message in messages:
            self.announcer.receive(message)
            self._scalars.receive(message)
