"""Steps that rewrite the weights."""

from __future__ import annotations

import math

from fastev.checks.findings import Finding
from fastev.checks.pulse import Pulse
from fastev.checks.rules.rule import Rule, Streak, listed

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
        self._norm = self._calm_rate = 0.0  # As the streak began, and before it.
        self._opening: dict[str, float] = {}  # Its first ratios, which later ones only compound.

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
        large = {name: ratio for name, ratio in ratios.items() if ratio > RATIO}
        if not self._streak.length:
            self._norm, self._opening = pulse.norm, large
        elif len(ratios) == 1 and pulse.norm < self._norm:
            large = {}  # A lone matrix goes as far as its targets ask, and its gradient falls.
        if not large:
            self._calm_rate = pulse.rate or 0.0
        # At a rate that did no harm before, they are what a spike has left in the momentum.
        self.causes = ("spike",) if 0 < (pulse.rate or 0) < 2 * self._calm_rate else ()
        length = self._streak.note(large, pulse.step)
        self.curious = 0 < length < SAMPLES
        if length < SAMPLES:
            return None
        names = sorted(self._opening, key=self._opening.__getitem__, reverse=True)
        return self.finding(
            self._streak.since,
            names,
            f"steps rewrite {listed(names)}: one update was {self._opening[names[0]]:.3g} times "
            "the size that the weights began with, where 0.001 to 0.01 is usual. Lower the "
            "learning rate"
            + (f", which is up to {pulse.rate:.3g}" if pulse.rate else "")
            + ", or check the scale of the loss.",
        )
