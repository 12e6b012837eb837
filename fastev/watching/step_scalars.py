"""The scalars from each step's record: the loss, the norm, and those before an incident."""

from __future__ import annotations

import math
from typing import Any

from fastev.checks.recent_norms import RecentNorms
from fastev.checks.step_record import StepRecord
from fastev.checks.tags import LOSS, UNCLIPPED_NORM
from fastev.watching.announcer import Announcer
from fastev.watching.distributed.shards import is_first_holder
from fastev.watching.error_boundary import ErrorBoundary
from fastev.watching.model_index import ModelIndex

_MOST_SHARES = 1 << 16


class StepScalars:
    def __init__(self, index: ModelIndex, announcer: Announcer, boundary: ErrorBoundary) -> None:
        self.last_step: float = -math.inf
        self._index, self._to, self._boundary = index, announcer, boundary
        self._prefix = announcer.prefix and f"{announcer.prefix}/"
        self._recent = RecentNorms()
        self._shares: list[tuple[int, float]] = []  # This rank's part of each squared norm.
        self._sums: dict[int, list[float]] = {}

    def note(self, record: StepRecord) -> None:
        """Of steps with one number, the first is written."""
        self._recent.add(record)
        if record.step <= self.last_step:
            return
        self.last_step = record.step
        scalars = {} if record.loss is None else {LOSS: record.loss}
        if record.grads and not self._index.is_sharded:
            scalars[UNCLIPPED_NORM] = record.norm
        elif record.grads and self._to.mailbox and len(self._shares) < _MOST_SHARES:
            self._note_share(record)
        self._write(record.step, scalars)

    def write_recent(self, reported: bool) -> bool:
        """At an incident. Says whether they were due."""
        steps = self._recent.take(reported)
        for step, scalars in steps.items():
            self._write(step, scalars)
        return bool(steps)

    def post(self) -> None:
        if self._to.mailbox and self._shares:
            shares, self._shares = self._shares, []
            self._to.mailbox.post({"shares": shares})

    def receive(self, message: dict[str, Any]) -> None:
        for step, squares in message.get("shares", ()):
            self._sums.setdefault(step, []).append(squares)
            if self._to.mailbox and len(self._sums[step]) == self._to.mailbox.size:
                self._write(step, {UNCLIPPED_NORM: math.sqrt(sum(self._sums.pop(step)))})

    def _note_share(self, record: StepRecord) -> None:
        if self._index.has_partial_grads:
            reason = "each rank has only a term of some gradients"
            self._boundary.warn_once(f"watch leaves out {UNCLIPPED_NORM}, since {reason}")
            return
        squares = 0.0
        for name, weight in zip(self._index.names, self._index.weights(), strict=True):
            if is_first_holder(weight) if hasattr(weight, "placements") else self._to.outlet:
                squares += (norm := record.grads.get(name, 0.0)) * norm
        self._shares.append((record.step, squares))

    def _write(self, step: int, scalars: dict[str, float]) -> None:
        if self._to.outlet and self._to.is_first_watcher():
            for tag, number in scalars.items():
                self._to.outlet.add_number(self._prefix + tag, number, step)
