"""Hidden tanh or sigmoid units that are stuck at their ends."""

from __future__ import annotations

import numpy as np

from fastev.checks.findings import Finding
from fastev.checks.pulse import Pulse
from fastev.checks.rules.rule import Rule, Streak, named

END = 0.99
"""Past this magnitude of tanh, and the like of a sigmoid, the slope is 2% of its highest."""
STUCK, SHARE, SAMPLES = 0.75, 0.6, 3


class Saturated(Rule):
    kind = "saturated"
    causes = ("large_updates", "exploding")
    sampled = True

    def __init__(self) -> None:
        super().__init__()
        self._streaks: dict[str, Streak] = {}

    def see(self, pulse: Pulse) -> Finding | None:
        found = []
        for units in pulse.units:
            if units.curve != "relu":
                streak = self._streaks.setdefault(units.name, Streak())
                stuck = int(np.count_nonzero(units.shares >= STUCK))
                if streak.note(stuck >= SHARE * units.shares.size, pulse.step) >= SAMPLES:
                    found.append((units, stuck, streak.since))
        if not found:
            return None
        units, stuck, since = found[0]
        return self.finding(
            since,
            [name for units, *_ in found for name in units.where],
            f"{stuck} of the {units.shares.size} {units.curve} units of {named(units.name)} are "
            f"at an end of their range for most inputs ({units.shares.mean():.0%} of all values "
            "are), so little gradient passes. Normalise the inputs, or start with smaller "
            "weights.",
        )
