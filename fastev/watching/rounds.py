"""Which steps of several optimizers make one step of training.

It ends when each optimizer has stepped, or when one steps again.
"""

from __future__ import annotations

from collections.abc import Iterable

from fastev.watching.optimizers import Followed

_IDLE_STEPS = 32
"""After sitting so many steps out, an optimizer that was discovered is no longer waited for."""


class Rounds:
    """With no `named` optimizers, they are learnt from `admit`."""

    def __init__(self, named: Iterable[Followed]) -> None:
        self.stepped: set[Followed] = set()
        self.taken = 0
        """How many optimizers have stepped in this step."""
        self.ended = 0
        self._expected = {leaf: 0 for one in named for leaf in one.leaves}  # With its last step.
        self._named = self._settled = bool(self._expected)
        self._holders: dict[int, Followed] = {}
        self._unheld: set[int] | None = None
        self._replaced = False

    def admit(self, new: Followed, trainable: Iterable[int]) -> None:
        """Until all `trainable` parameters are held or one steps again, others may yet come."""
        for old in {self._holders[key] for key in new.held if key in self._holders}:
            if old.held <= new.held:
                self._replaced |= not self.stepped.isdisjoint(old.leaves)
                for leaf in old.leaves:
                    self._expected.pop(leaf, None)
        self._holders.update(dict.fromkeys(new.held, new))
        self._expected.update(dict.fromkeys(new.leaves, self.ended))
        if self._unheld is None:
            self._unheld = set(trainable)
        self._unheld -= new.held
        self._settled |= not self._unheld

    def ends_before(self, one: Followed) -> bool:
        """Whether the others have sat a step out, so that this optimizer begins the next."""
        if not self._replaced and self.stepped.isdisjoint(one.leaves):
            return False
        self._settled = True
        self._expected = {
            leaf: last
            for leaf, last in self._expected.items()
            if leaf.optimizer() and (self._named or self.ended - last < _IDLE_STEPS)
        }
        return True

    def add(self, one: Followed) -> None:
        self.taken += 1
        for leaf in one.leaves:
            self._expected[leaf] = self.ended
            self.stepped.add(leaf)

    def is_complete(self) -> bool:
        return self._settled and len(self.stepped) >= len(self._expected)

    def end(self) -> None:
        self.stepped.clear()
        self.taken, self._replaced = 0, False
        self.ended += 1
