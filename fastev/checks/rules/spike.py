"""A leap of the gradients' norm, and the layers that lead it."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Sequence

from fastev.checks.findings import Finding
from fastev.checks.pulse import Call, Pulse
from fastev.checks.rules.rule import Rule, listed, named

LEAP = 8
"""Over the highest of the recent steps. A multiple of their spread would flag a steady run."""
OVER_THE_START = 4
"""Once a run has converged, one hard batch brings its early gradients back, and no more."""
WINDOW, LEAST, START = 128, 8, 16


class Spike(Rule):
    kind = "spike"
    causes = ("large_updates", "exploding")

    def __init__(self) -> None:
        super().__init__()
        self._recent: collections.deque[float] = collections.deque(maxlen=WINDOW)
        self._early: list[float] = []
        self._graded: set[str] = set()
        self._before: collections.deque[Sequence[Call]] = collections.deque(maxlen=START)
        self._leaps = self._count = 0

    def see(self, pulse: Pulse) -> Finding | None:
        norm, recent = pulse.norm, self._recent
        if not self._graded.issuperset(pulse.grads):  # A layer is unfrozen, or first used.
            new = [one for name, one in pulse.grads.items() if name not in self._graded]
            self._graded.update(pulse.grads)
            if recent and max(new) > max(recent):
                recent.clear()
                self._early.clear()
                self._count = 0
        self.curious = False
        if len(recent) >= LEAST and norm > LEAP * recent[-1] and norm > LEAP * max(recent):
            self._leaps += 1
            if self._leaps <= LEAST and norm > OVER_THE_START * statistics.median(self._early):
                self.curious = self._leaps == 1
                return self._describe(pulse)  # It is not remembered, so it hides no later one.
        self._leaps = 0
        if norm:
            recent.append(norm)
            self._count += 1
            if len(recent) > max(
                self._count // 2, START
            ):  # The start's large norms would hide one.
                recent.popleft()
            self._before.append(pulse.calls)
            if len(self._early) < START:
                self._early.append(norm)
        return None

    def _describe(self, pulse: Pulse) -> Finding:
        squares = {layer: (one / pulse.norm) ** 2 for layer, one in pulse.grads_by_layer().items()}
        leading = sorted(squares, key=squares.__getitem__, reverse=True)[:3]
        leading = [layer for layer in leading if squares[layer] >= squares[leading[0]] / 10]
        usual = {call.layer: call.rms for call in self._before[0]}
        moved = next((c for c in pulse.calls if c.rms > LEAP * usual.get(c.layer, c.rms) > 0), None)
        return self.finding(
            pulse.step,
            [moved.layer, *leading] if moved else leading,
            f"the gradients' norm leapt to {pulse.norm:.3g} before clipping, from at most "
            f"{max(self._recent):.3g} in the {len(self._recent)} steps before. Most of it is in "
            f"{listed(leading)}. "
            + (
                f"The first output to leap was that of {named(moved.layer)}, by "
                f"{moved.rms / usual[moved.layer]:.3g} times. "
                if moved
                else ""
            )
            + "The usual causes are a bad batch or target, and too high a learning rate.",
        )
