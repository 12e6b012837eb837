"""The scalars from each step's record: the loss, the norm, and those before an incident."""

from __future__ import annotations

import math

from fastev.checks.recent_norms import RecentNorms
from fastev.checks.step_record import StepRecord
from fastev.checks.tags import LOSS, UNCLIPPED_NORM
from fastev.watching.announcer import Announcer


class StepScalars:
    def __init__(self, announcer: Announcer) -> None:
        self.last_step: float = -math.inf
        self._to = announcer
        self._prefix = announcer.prefix and f"{announcer.prefix}/"
        self._recent = RecentNorms()

    def note(self, record: StepRecord) -> None:
        """Of steps with one number, the first is written."""
        self._recent.add(record)
        if record.step <= self.last_step:
            return
        self.last_step = record.step
        scalars = {} if record.loss is None else {LOSS: record.loss}
        if record.grads and "grads" not in record.missing:
            scalars[UNCLIPPED_NORM] = record.norm
        self._write(record.step, scalars)

    def write_recent(self, reported: bool) -> bool:
        """At an incident. Says whether they were due."""
        steps = self._recent.take(reported)
        for step, scalars in steps.items():
            self._write(step, scalars)
        return bool(steps)

    def _write(self, step: int, scalars: dict[str, float]) -> None:
        if self._to.outlet and self._to.is_first_watcher():
            for tag, number in scalars.items():
                self._to.outlet.add_number(self._prefix + tag, number, step)
