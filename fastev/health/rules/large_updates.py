"""Steps that rewrite the weights."""

from __future__ import annotations

import math

from fastev.health.findings import Finding
from fastev.health.pulse import Pulse
from fastev.health.rules.rule import Rule, Streak, listed

RATIO, SAMPLES = 0.5, 3


class LargeUpdates(Rule):
    """Large steps inflate a weight, so they are set against its size when it was first seen.

    One that starts at or near zero is taken to have the size that torch would have given it.
    """

    kind = "large_updates"
    sampled = True

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[str, float] = {}
        self._streak = Streak()

    def see(self, pulse: Pulse) -> Finding | None:
        ratios = {}
        for name, change in pulse.changes.items():
            if (part := pulse.parts[name]).is_matrix:
                if name not in self._sizes:
                    inputs = max(math.prod(part.shape[1:]), part.shape[0] * (not change.rms))
                    self._sizes[name] = max(change.rms, (3 * inputs) ** -0.5)
                if change.stepped:
                    ratios[name] = change.stepped / self._sizes[name]
        if not ratios:
            return None
        large = sorted((n for n in ratios if ratios[n] > RATIO), key=ratios.__getitem__)[::-1]
        length = self._streak.note(large, pulse.step)
        self.curious = 0 < length < SAMPLES
        if length < SAMPLES:
            return None
        return self.finding(
            self._streak.since,
            large,
            f"steps rewrite {listed(large)}: one update was {ratios[large[0]]:.3g} times the size "
            "that the weights began with, where 0.001 to 0.01 is usual. Lower the learning rate"
            + (f", which is up to {pulse.rate:.3g}" if pulse.rate else "")
            + ", or check the scale of the loss.",
        )
