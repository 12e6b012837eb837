"""Which steps are logged."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

from fastev.inputs.arguments import positive_int, step_number

_REMEMBERED_REPEATS = 8


class Schedule:
    """Numbers the steps, and picks the first at or past each multiple of `every`.

    Hooks must be in place before a step begins, when a callable cannot yet give its number. That
    is foreseen from the latest strides, with room to spare if they vary.
    """

    def __init__(self, every: int | None, step: int | Callable[[], Any] | None) -> None:
        self.every = None if every is None else positive_int(every, "every")
        self.given = step is not None
        self.insists = 0
        """How many of the next steps are logged, whatever their numbers."""
        self.find: Callable[[], int | Callable[[], int]] | None = None
        """Gives what `step` would, once the first step has come."""
        self.offset = 0
        """How far its numbers have been moved from a count that begins at 0 on every rank."""
        self.shared = False
        """Whether other ranks must log the same steps, which are then picked by that count."""
        self.first: int | None = None
        self.last: int | None = None
        self._ask = step if callable(step) else None
        self._next = 0 if callable(step) else step_number(step)
        self._strides: collections.deque[int] = collections.deque(maxlen=32)
        self._reach = 0
        self._since_repeat = _REMEMBERED_REPEATS

    def advance(self) -> int | None:
        """Count a step, and return its number if it is logged."""
        if find := self.find:
            self.find = None
            if callable(found := find()):
                self._ask = found
            else:
                self.move(found)
            self.insists = self.insists or 1
        step = self._now()
        due = self._due(step)
        self.insists = max(self.insists - due, 0)
        if self.last is None:
            self.first = step
        elif self._ask:
            self._since_repeat = 0 if step == self.last else self._since_repeat + 1
            if step > self.last:
                self._strides.append(step - self.last)
                longest = max(self._strides)
                self._reach = longest if longest == min(self._strides) else 3 * longest
        self.last, self._next = step, step + 1
        return step if due else None

    def move(self, by: int) -> None:
        self.offset, self._next = self.offset + by, self._next + by
        if self.first is not None and self.last is not None:
            self.first, self.last = self.first + by, self.last + by

    def restart(self) -> None:
        """Number the next step as the first."""
        if self.first is not None:
            self._next, self.first, self.last = self.first, None, None

    def foresees(self) -> bool:
        """Whether the next step may be logged."""
        if self._ask is None or self.every is None or self.insists:
            return self._due(self._next)
        return self.last is None or not self._reach or self._due(self.last + self._reach)

    def stalled(self) -> bool:
        """Whether a number that repeats, such as an epoch's, shows that this step is not logged."""
        return self._since_repeat < _REMEMBERED_REPEATS and not self._due(self._now())

    def _now(self) -> int:
        return self._next if self._ask is None else step_number(self._ask())

    def _due(self, step: int) -> bool:
        if self.every is None or step == self.last:
            return False
        base = self.offset * self.shared
        passed = (
            self.last is not None and (step - base) // self.every > (self.last - base) // self.every
        )
        return bool(self.insists) or passed or (step - base) % self.every == 0
