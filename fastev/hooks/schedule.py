"""Which steps are logged."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

from fastev.arguments import positive_int, step_number


class Schedule:
    """Numbers the steps, and picks the first at or past each multiple of `every`.

    Hooks must be in place before a step begins, when a callable cannot yet give its number. That
    is foreseen from the longest of the latest strides.
    """

    def __init__(self, every: int | None, step: int | Callable[[], Any] | None) -> None:
        self.every = None if every is None else positive_int(every, "every")
        self.last: int | None = None
        self._ask = step if callable(step) else None
        self._next = 0 if callable(step) else step_number(step)
        self._strides: collections.deque[int] = collections.deque(maxlen=8)

    def advance(self) -> int | None:
        """Count a step, and return its number if it is logged."""
        if self.every is None:
            return None
        step = self._now()
        due = self._due(step)
        if self._ask and self.last is not None:
            self._strides.append(step - self.last)
        self.last, self._next = step, step + 1
        return step if due else None

    def foresees(self) -> bool:
        """Whether the next step may be logged."""
        if self._ask is None or self.every is None:
            return self._due(self._next)
        if self.last is None or not self._strides:
            return True
        return self._due(self.last + max(1, *self._strides))

    def stalled(self) -> bool:
        """Whether a number that repeats, such as an epoch's, shows that this step is not logged."""
        return 0 in self._strides and not self._due(self._now())

    def _now(self) -> int:
        return self._next if self._ask is None else step_number(self._ask())

    def _due(self, step: int) -> bool:
        if self.every is None or step == self.last:
            return False
        passed = self.last is not None and step // self.every > self.last // self.every
        return passed or step % self.every == 0
