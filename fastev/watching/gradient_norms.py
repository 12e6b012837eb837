"""The norm of each gradient before any clipping.

It is taken when one of torch's functions is about to clip the gradient. A loop that calls none may
clip by its own arithmetic, so there it is taken as each backward pass ends. What neither has seen
is measured at the step.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fastev.checks.events import Update

if TYPE_CHECKING:
    from fastev.watching.meter import Meter


class GradientNorms:
    def __init__(self, index: Any, meter: Meter) -> None:
        self._index, self._meter = index, meter
        self._torch_clips = False  # As it did in the last step.
        self._groups: list[tuple[list[str], Any, bool]] = []  # Names, norms, and whether scaled.
        self._group_of: dict[str, int] = {}  # For each name that no step has taken yet.
        self._unclipped: dict[int, str] | None = None  # By the gradient's id.

    def forget(self) -> None:
        self._groups, self._group_of, self._unclipped = [], {}, None

    def after_backward(self) -> None:
        if not self._torch_clips:
            self._measure(*_present(self._index.names, self._index.grads()), scaled=True)

    def before_clipping(self, grads: Sequence[Any], unscaled: bool) -> None:
        if getattr(self._index, "shards", None):  # They are views, which no id tells.
            return
        if self._unclipped is None:
            self._unclipped = dict(
                zip(map(id, self._index.grads()), self._index.names, strict=True)
            )
        new = {self._unclipped.pop(id(one)): one for one in grads if id(one) in self._unclipped}
        self._measure(list(new), list(new.values()), scaled=not unscaled)

    def take(self, update: Update) -> list[Any]:
        """The groups with the update's gradients, each with its names that count, if not all."""
        if update.reduces_late:
            self.forget()
        names, grads = _present(update.names, update.unclipped or update.grads)
        unclipped, group_of = self._unclipped, self._group_of
        if names:
            self._torch_clips = unclipped is not None and id(grads[0]) not in unclipped
        if self._groups and self._groups[-1][0] == names and len(group_of) == len(names):
            taken = [(*self._groups[-1], None)]  # The usual case, with the fewest calls.
            self.forget()
            return taken
        rest = {name: one for name, one in zip(names, grads, strict=True) if name not in group_of}
        self._measure(list(rest), list(rest.values()), update.scaled)
        wanted: dict[int, set[str]] = {}
        for name in names:
            wanted.setdefault(group_of.pop(name), set()).add(name)
        found = [(*self._groups[number], own) for number, own in wanted.items()]
        if not group_of:
            self.forget()
        return found

    def _measure(self, names: list[str], grads: list[Any], scaled: bool) -> None:
        if names:
            self._groups.append((names, self._meter.norms(grads), scaled))
            self._group_of.update(dict.fromkeys(names, len(self._groups) - 1))


def _present(names: Sequence[str], grads: Sequence[Any]) -> tuple[list[str], list[Any]]:
    present = [grad for grad in grads if grad is not None]
    if len(present) == len(grads):
        return list(names), present
    return [name for name, grad in zip(names, grads, strict=True) if grad is not None], present
