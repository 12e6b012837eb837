"""The recent steps' norms by layer, which are written when something goes wrong."""

from __future__ import annotations

import collections

from fastev.checks.step_record import StepRecord
from fastev.checks.tags import ACTIVATIONS, BEFORE, GRADS

STEPS = 32
_FIRST_GAP = 64


class RecentNorms:
    """The gap between incidents that are written doubles, so a noisy run has few."""

    def __init__(self) -> None:
        self._records: collections.deque[StepRecord] = collections.deque(maxlen=STEPS)
        self.add = self._records.append
        self._gap, self._next_age = _FIRST_GAP, 0
        self._written: int | None = None

    def take(self, reported: bool) -> dict[int, dict[str, float]]:
        """Tags and values by step, or none if it is too soon and nothing new was `reported`."""
        age = self._records[-1].age
        if age < self._next_age and not reported:
            return {}
        self._next_age, self._gap = age + self._gap, 2 * self._gap
        found = {}
        for record in self._records:  # Of steps with one number, the last is kept.
            if self._written is None or record.step > self._written:
                kinds = (ACTIVATIONS, record.outputs_by_layer()), (GRADS, record.grads_by_layer())
                found[record.step] = {
                    f"{BEFORE}{kind}/{layer}": norm
                    for kind, norms in kinds
                    for layer, norm in norms.items()
                }
        self._written = max(found, default=self._written)
        return found
