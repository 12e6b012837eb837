"""The state of a training step, and which calls of optimizers make one.

With several optimizers, a step ends when each has stepped, or when one steps again.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable

from fastev.checks.events import Events, Step, Update
from fastev.watching.tracer.wrappers import Followed

State = enum.Enum("State", "BETWEEN CALLED UPDATING WAITING")
"""Between steps; in an optimizer, before its gradients are final and after; between optimizers."""

_TRANSITIONS = {
    # An optimizer may step inside another's closure or step, so `start` can come in any state.
    "start": (set(State), State.CALLED, "pre_optim_step"),
    "ready": ({State.CALLED, State.WAITING}, State.UPDATING, "gradients_ready"),
    "done": ({State.UPDATING, State.WAITING}, State.WAITING, "post_optim_step"),
}
"""For each thing that an optimizer does: the states that allow it, the next one, and the event."""

_IDLE_STEPS = 32
"""After sitting so many steps out, an optimizer that was discovered is no longer waited for."""


class Steps:
    """`number` gives each new step, or None if it is not to be seen."""

    def __init__(self, emit: Events, number: Callable[[], Step | None]) -> None:
        self.state = State.BETWEEN
        self.count = 0
        """Of the steps of any optimizer, and those counted by hand."""
        self.ended = 0
        self.provisional = False
        """Whether the first step stays open, since the program may yet count it by hand."""
        self._emit, self._number = emit.emit, number
        self._stepped: set[Followed] = set()
        self._expected: dict[Followed, int] = {}  # Each with its last step.
        self._named = self._settled = self._replaced = False
        self._holders: dict[int, Followed] = {}
        self._unheld: set[int] | None = None

    def expect(self, named: Iterable[Followed]) -> None:
        self._expected = {leaf: 0 for one in named for leaf in one.leaves}
        self._named = self._settled = bool(self._expected)

    def admit(self, new: Followed, trainable: Iterable[int]) -> None:
        """Until all `trainable` parameters are held or one steps again, others may yet come."""
        for old in {self._holders[key] for key in new.held if key in self._holders}:
            if old.held <= new.held:
                self._replaced |= not self._stepped.isdisjoint(old.leaves)
                for leaf in old.leaves:
                    self._expected.pop(leaf, None)
        self._holders.update(dict.fromkeys(new.held, new))
        self._expected.update(dict.fromkeys(new.leaves, self.ended))
        if self._unheld is None:
            self._unheld = set(trainable)
        self._unheld -= new.held
        self._settled |= not self._unheld

    def join(self, one: Followed | None) -> bool:
        """An optimizer is called, or a step is counted by hand. Says whether it is a new step."""
        self.count += 1
        if one and self._stepped and (self._replaced or not self._stepped.isdisjoint(one.leaves)):
            self._settled = True  # The others have sat a step out.
            self._expected = {
                leaf: last
                for leaf, last in self._expected.items()
                if leaf.optimizer() and (self._named or self.ended - last < _IDLE_STEPS)
            }
            self.end()
        if is_new := self.state is State.BETWEEN:
            self.state = State.WAITING
            if step := self._number():
                self._emit("pre_step", step)
        for leaf in one.leaves if one else ():
            self._expected[leaf] = self.ended
            self._stepped.add(leaf)
        return is_new

    def advance(self, what: str, update: Update) -> None:
        allowed, state, event = _TRANSITIONS[what]
        if self.state in allowed:
            self.state = state
            self._emit(event, update)

    def is_complete(self) -> bool:
        held_open = self.provisional and not self.ended
        return self._settled and len(self._stepped) >= len(self._expected) and not held_open

    def end(self) -> None:
        """In any state. This may be repeated."""
        self._stepped.clear()
        self.ended += self.state is not State.BETWEEN
        self.state, self._replaced = State.BETWEEN, False
        self._emit("post_step")
