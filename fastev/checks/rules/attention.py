"""Attention logits that are far too large."""

from __future__ import annotations

import numpy as np

from fastev.checks.findings import Finding
from fastev.checks.pulse import Pulse
from fastev.checks.rules.rule import Rule, Streak, named

TYPICAL, ANY_HEAD = 50.0, 2000.0
"""A healthy model has a few heads in the hundreds, such as one that finds the previous token."""
SAMPLES = 2


class AttentionLogits(Rule):
    kind = "attention"
    causes = ("large_updates", "exploding")
    sampled = True

    def __init__(self) -> None:
        super().__init__()
        self._streak = Streak()

    def see(self, pulse: Pulse) -> Finding | None:
        if not pulse.attention:
            return None
        large = []
        for where, spreads in pulse.attention:
            typical, largest = float(np.median(spreads)), float(spreads.max())
            if typical > TYPICAL or largest > ANY_HEAD:
                large.append((where, typical, largest))
        length = self._streak.note(large, pulse.step)
        self.curious = length == 1
        if length < SAMPLES:
            return None
        large.sort(key=lambda one: one[1], reverse=True)
        where, typical, largest = large[0]
        return self.finding(
            self._streak.since,
            [one[0] for one in large],
            f"attention logits in {named(where)} are far too large: a query's highest is typically "
            f"{typical:.3g} above its mean, and up to {largest:.3g}, so the softmax is one-hot and "
            "passes little gradient. Check the 1/sqrt(d) scale, normalise queries and keys, or "
            "lower the learning rate.",
        )
