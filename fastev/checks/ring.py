"""The recent steps' norms by layer, which are written when something goes wrong."""

from __future__ import annotations

import collections

from fastev.checks.pulse import Pulse
from fastev.checks.tags import ACTIVATIONS, BEFORE, GRADS

STEPS = 32
_FIRST_GAP = 64


class Ring:
    """The gap between incidents that are written doubles, so a noisy run has few."""

    def __init__(self) -> None:
        self._pulses: collections.deque[Pulse] = collections.deque(maxlen=STEPS)
        self.add = self._pulses.append
        self._gap, self._next_age = _FIRST_GAP, 0
        self._written: int | None = None

    def spill(self, told: bool) -> dict[int, dict[str, float]]:
        """Tags and values by step, or none if it is too soon and no finding has been `told`."""
        age = self._pulses[-1].age
        if age < self._next_age and not told:
            return {}
        self._next_age, self._gap = age + self._gap, 2 * self._gap
        found = {}
        for pulse in self._pulses:  # Of steps with one number, the last is kept.
            if self._written is None or pulse.step > self._written:
                kinds = (ACTIVATIONS, pulse.outputs_by_layer()), (GRADS, pulse.grads_by_layer())
                found[pulse.step] = {
                    f"{BEFORE}{kind}/{layer}": norm
                    for kind, norms in kinds
                    for layer, norm in norms.items()
                }
        self._written = max(found, default=self._written)
        return found
