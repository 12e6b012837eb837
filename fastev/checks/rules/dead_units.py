"""Units or channels of a ReLU that never fire."""

from __future__ import annotations

import collections

import numpy as np

from fastev.checks.findings import Finding
from fastev.checks.pulse import Pulse, Units
from fastev.checks.rules.rule import Rule, named

SHARE = 0.75
SAMPLES, INPUTS, MOST_SAMPLES = 3, 128, 32
"""A unit is dead once it has been silent for so many samples and inputs."""
FROM_AGE = 8


class DeadUnits(Rule):
    kind = "dead_units"
    causes = ("large_updates", "exploding")
    sampled = True

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[tuple[str, int], collections.deque[tuple[int, Units]]] = {}

    def see(self, pulse: Pulse) -> Finding | None:
        found, self.curious = [], False
        for units in pulse.units:
            if units.curve == "relu":
                key = units.name, units.shares.size
                seen = self._seen.setdefault(key, collections.deque(maxlen=MOST_SAMPLES))
                seen.append((pulse.step, units))
                if np.mean(units.shares == 0) >= SHARE and (dead := _dead(seen)):
                    found.append((units, *dead))
        if not found or pulse.age < FROM_AGE:
            return None
        units, since, count, inputs = found[0]
        later = f", and {len(found) - 1} later activations are like it" if found[1:] else ""
        return self.finding(
            since,
            [name for units, *_ in found for name in units.where],
            f"{count} of the {units.shares.size} units of {named(units.name)} have not fired on "
            f"any of {inputs:,} inputs, so they cannot learn{later}. The usual causes are too "
            "high a learning rate, a negative bias, and inputs that are not normalised.",
        )


def _dead(seen: collections.deque[tuple[int, Units]]) -> tuple[int, int, int] | None:
    """Since when, how many, and on how many inputs: from as far back as most units are silent."""
    silent, inputs, found = np.True_, 0, None
    for samples, (step, units) in enumerate(reversed(seen), 1):
        silent, inputs = silent & (units.shares == 0), inputs + units.inputs
        if silent.mean() < SHARE:
            break
        if samples >= SAMPLES and inputs >= INPUTS:
            found = step, int(silent.sum()), inputs
    return found
