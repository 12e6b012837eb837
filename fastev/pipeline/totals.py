"""A sum that any thread or signal handler may add to, without a lock."""

from __future__ import annotations

from typing import TypeAlias

_Link: TypeAlias = "tuple[int, dict[None, _Link]]"


class RunningTotal:
    """A queue of changes, each of which carries the total so far and a slot for the next.

    `setdefault` fills a slot only once, so of two threads one wins and the other goes on from the
    winner's total. `_recent` may be any link: an old one only makes the walk to the end longer.
    """

    __slots__ = ("_recent",)

    def __init__(self) -> None:
        self._recent: _Link = (0, {})

    def add(self, amount: int) -> int:
        """The total with this change and all before it."""
        total, slot = self._recent
        while True:
            mine: _Link = (total + amount, {})
            total, slot = link = slot.setdefault(None, mine)
            if link is mine:
                self._recent = mine
                return total

    def value(self) -> int:
        total, slot = self._recent
        while slot:
            total, slot = slot[None]
        return total
