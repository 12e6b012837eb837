"""Steps that round away."""

from __future__ import annotations

import math

from fastev.checks.findings import Finding
from fastev.checks.pulse import Pulse
from fastev.checks.rules.rule import Rule, Streak, grouped

SHARE, SAMPLES = 0.7, 3
NARROW = ("bfloat16", "float16")
FROM_AGE = 16
"""Before this, and while the learning rate rises, steps may be meant to be tiny."""


class LostUpdates(Rule):
    kind = "lost_updates"
    causes = ("vanishing", "dead_units", "underflow", "saturated", "large_updates", "exploding")
    sampled = True

    def __init__(self) -> None:
        super().__init__()
        self._streak = Streak()
        self._moved: set[str] = set()
        self._rate = self._top_rate = 0.0

    def see(self, pulse: Pulse) -> Finding | None:
        shares = {
            name: change.lost
            for name, change in pulse.changes.items()
            if change.lost is not None and pulse.parts[name].is_matrix
        }
        narrow = {name: lost for name, lost in shares.items() if pulse.parts[name].dtype in NARROW}
        if not (shares := narrow or shares):
            return None
        # Steps that once took hold and no longer do are those of a run that has converged.
        self._moved.update(name for name, lost in shares.items() if lost < SHARE / 2)
        rate = 1.0 if pulse.rate is None else pulse.rate
        steady = self._top_rate / 2 <= rate <= self._rate and rate > 0
        self._rate, self._top_rate = rate, max(self._top_rate, rate)
        sizes = {name: math.prod(pulse.parts[name].shape) for name in shares}
        stuck = [name for name in shares if shares[name] >= SHARE and name not in self._moved]
        size = sum(sizes[name] for name in stuck)
        seen = 2 * size > sum(sizes.values())
        if self._streak.note(seen, pulse.step) < SAMPLES or pulse.age < FROM_AGE or not steady:
            return None
        stuck.sort(key=shares.__getitem__, reverse=True)
        lost = sum(shares[name] * sizes[name] for name in stuck) / size
        dtype = pulse.parts[stuck[0]].dtype
        return self.finding(
            self._streak.since,
            stuck,
            f"steps round away in {grouped(stuck, pulse.parts)}: {lost:.0%} of the {dtype} values "
            "that have a gradient do not change. "
            + (
                "Keep the weights in float32 and use autocast, or round stochastically."
                if dtype in NARROW
                else "The learning rate, or the loss, is far too small for these weights."
            ),
        )
