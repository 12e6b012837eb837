"""Making known what the checks find: as a warning, in the run, and to the user's function."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

from fastev.checks import nonfinite
from fastev.checks.findings import Finding, decoded, encoded
from fastev.checks.pulse import Pulse
from fastev.checks.ring import Ring
from fastev.checks.tags import UNCLIPPED_NORM
from fastev.outlet import Outlet
from fastev.runtime.diagnostics import warn
from fastev.watching.anatomy import Anatomy
from fastev.watching.error_boundary import ErrorBoundary
from fastev.watching.histories import History
from fastev.watching.mailbox import Mailbox
from fastev.watching.shards import is_first_holder

_MOST_SHARES = 1 << 16


@dataclasses.dataclass(frozen=True)
class Audience:
    outlet: Outlet | None
    prefix: str
    rank: int | None  # Where there are several.
    mailbox: Mailbox | None  # Where they merge their values.
    on_finding: Callable[[Finding], object] | None


class Herald:
    def __init__(self, audience: Audience, history: History | None, boundary: ErrorBoundary):
        self.findings: list[Finding] = []
        self.wants_full_step = False
        self._to, self._history, self._boundary = audience, history, boundary
        self._ring, self._undelivered = Ring(), collections.deque[Finding]()
        self._stored: set[tuple[str, int, tuple[str, ...]]] = set()
        self._last_step: float = -math.inf
        self._shares: list[tuple[int, float]] = []  # This rank's part of each squared norm.
        self._sums: dict[int, list[float]] = {}

    def note(
        self, pulse: Pulse, anatomy: Anatomy, found: Iterable[Finding], incident: bool, blind: str
    ) -> None:
        """`blind` says why the pulse's gradients may have been clipped."""
        self._ring.add(pulse)
        if blind:
            self._boundary.warn_once(f"watch leaves out {UNCLIPPED_NORM}, since {blind}")
        elif pulse.grads and pulse.step > self._last_step:
            self._last_step = pulse.step
            if not anatomy.is_sharded:
                self._write(pulse.step, {UNCLIPPED_NORM: pulse.norm})
            elif self._to.mailbox and len(self._shares) < _MOST_SHARES:
                self._shares.append((pulse.step, self._share(pulse, anatomy)))
        for finding in found:
            self.tell(finding, pulse)
        if incident and (steps := self._ring.spill(told=bool(found))):
            self.wants_full_step = True
            for step, scalars in steps.items():
                self._write(step, scalars)

    def tell(self, finding: Finding, pulse: Pulse | None = None) -> None:
        about = [f"rank {self._to.rank}"] * (self._to.rank is not None) + [self._to.prefix[:-1]]
        message = ": ".join([*filter(None, about), finding.message])
        finding = dataclasses.replace(finding, message=message)
        self.findings.append(finding)
        self._undelivered.append(finding)
        if not self._history or self._history.speaks():
            warn(str(finding))
        broken = nonfinite.broken_in(self._to.prefix, pulse) if pulse else {}
        if self._to.outlet:
            self._store(finding, broken)
        elif self._to.mailbox:
            self._to.mailbox.post({"finding": encoded(finding).decode(), "broken": broken})

    def deliver(self) -> None:
        """Call the user's function, which may raise."""
        while self._undelivered:
            finding = self._undelivered.popleft()
            if self._to.on_finding:
                self._to.on_finding(finding)

    def post(self) -> None:
        """Before the ranks meet for a logged step, or part."""
        if self._to.mailbox and self._shares:
            shares, self._shares = self._shares, []
            self._to.mailbox.post({"shares": shares})

    def collect(self, closing: bool = False, patient: bool = False) -> None:
        """On the rank that writes, store what the others have posted."""
        if not (mailbox := self._to.mailbox):
            return
        for letter in mailbox.close(patient) if closing else mailbox.collect():
            finding = decoded(letter["finding"]) if "finding" in letter else None
            if finding and self._store(finding, letter["broken"]):
                self.findings.append(finding)
            for step, squares in letter.get("shares", ()):
                self._sums.setdefault(step, []).append(squares)
                if len(self._sums[step]) == mailbox.size:
                    self._write(step, {UNCLIPPED_NORM: math.sqrt(sum(self._sums.pop(step)))})

    def _share(self, pulse: Pulse, anatomy: Anatomy) -> float:
        squares = 0.0
        for name, norm in pulse.grads.items():
            parameter: Any = anatomy.parameters[name]
            sharded = hasattr(parameter, "placements")
            if is_first_holder(parameter) if sharded else self._to.outlet:
                squares += norm * norm
        return squares

    def _write(self, step: int, scalars: dict[str, float]) -> None:
        if self._to.outlet and self._history and self._history.speaks():
            for tag, number in scalars.items():
                self._to.outlet.add_number(self._to.prefix + tag, number, step)

    def _store(self, finding: Finding, broken: dict[str, list[str]]) -> bool:
        """Ranks with the same gradients find the same."""
        key = finding.kind, finding.step, finding.where
        if key in self._stored:
            return False
        self._stored.add(key)
        if self._to.outlet and self._history and self._history.speaks():
            self._to.outlet.add_finding(self._to.prefix, finding, broken)
        return True
