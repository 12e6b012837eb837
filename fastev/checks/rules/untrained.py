"""Parameters that need gradients, but are in no optimizer or never get any."""

from __future__ import annotations

import re

from fastev.checks.findings import Finding
from fastev.checks.pulse import Pulse
from fastev.checks.rules.rule import Rule, grouped

UNHELD = 2
"""In how many samples a parameter must have had a gradient, and not have changed."""
CALLED, UNCALLED, AT_THE_END = 16, 256, 32
"""How many steps it may go without any. One that is not called may be an expert that sits out, and
one that gets zeros may wait for a reward, or for its term of the loss to be switched on."""
SETTLED = 4
"""By this age, what starts at zero lets gradients pass."""
_STOP_GRADIENTS = "dead_units", "underflow", "vanishing", "saturated", "large_updates", "exploding"


class Untrained(Rule):
    kind = "untrained"

    def __init__(self) -> None:
        super().__init__()
        self._graded: set[str] = set()
        self._zero: set[str] = set()  # With only zeros for gradients, as a bias before a norm may.
        self._since: dict[str, tuple[int, int, float]] = {}  # The step, age and digest.
        self._unheld: dict[str, int] = {}
        self._told: set[str] = set()
        self._sat_out: set[str] = set()  # Which have had no gradient at some sample.
        self._last: Pulse | None = None
        self._idle: list[str] = []

    def see(self, pulse: Pulse) -> Finding | None:
        if not self._graded.issuperset(pulse.grads):
            self._graded.update([name for name, norm in pulse.grads.items() if norm])
            self._zero = (self._zero | pulse.grads.keys()) - self._graded
        if not pulse.changes:
            return None
        self._last, unheld, self._idle = pulse, [], []
        for name, change in pulse.changes.items():
            since = self._since.get(name)
            decays = change.stepped and name not in self._graded
            if since and pulse.age >= SETTLED and not pulse.grads.get(name):
                self._sat_out.add(name)
            if not pulse.parts[name].trainable:
                self._since.pop(name, None)
            elif since is None or (since[2] != change.digest and not decays):
                self._since[name], self._unheld[name] = (pulse.step, pulse.age, change.digest), 0
            elif name in self._told:
                continue
            elif not change.held:
                self._unheld[name] += change.orphaned
                if self._unheld[name] >= UNHELD:
                    unheld.append(name)
            elif name not in self._graded:
                self._idle.append(name)
        if unheld:
            self.causes = ()
            return self._tell(
                unheld,
                "{} get{s} gradients but {are} in no optimizer, so {they} never change{s}. Pass "
                "{them} to the optimizer, after any copy of the model or change of its layers, or "
                "freeze {them} with requires_grad_(False).",
            )
        return self._without_gradients(UNCALLED)

    def conclude(self) -> Finding | None:
        return self._without_gradients(AT_THE_END)

    def _without_gradients(self, patience: int) -> Finding | None:
        if not (pulse := self._last) or not self._idle:
            return None
        cut_off = pulse.used - self._zero
        names = [
            name
            for name in self._idle
            if name not in self._graded
            and pulse.age - self._since[name][1] >= (CALLED if name in cut_off else patience)
        ]
        # With no gradient at all, the watcher says why.
        if not (names and (self._graded or self._zero) and (names := self._odd(names, pulse))):
            return None
        steps, self.causes = pulse.age - self._since[names[0]][1], _STOP_GRADIENTS
        return self._tell(
            names,
            f"{{}} {{have}} had no gradient in {steps} steps, so {{they}} {{are}} not trained. "
            + (
                "The forward pass uses {them}: look for a detach(), .data, .item() or no_grad on "
                "the way to the loss, an output that is dropped, a factor of 0, or a function "
                "with no slope, such as round() or a final ReLU."
                if names[0] in pulse.used
                else "Check that the forward pass uses {them}, or freeze {them}."
            ),
        )

    def _odd(self, names: list[str], pulse: Pulse) -> list[str]:
        """Leave out an expert whose like take turns, and a needless part of a layer that learns."""
        parts = pulse.parts
        matrices = [name for name, part in parts.items() if part.is_matrix]
        learning = {parts[name].module for name in matrices if name in self._graded}
        stuck = {parts[name].module for name in matrices} - learning
        in_turns = set(map(_family, self._sat_out & self._graded))
        return [
            name
            for name in names
            if (name in pulse.used or _family(name) not in in_turns)
            and (name not in self._zero or parts[name].module in stuck)
            and not (name.endswith("bias") and parts[name].module in learning)
        ]

    def _tell(self, names: list[str], template: str) -> Finding:
        assert self._last is not None
        self._told.update(names)
        self._idle = [name for name in self._idle if name not in self._told]
        one = (
            ("s", "is", "it", "it", "has")
            if len(names) == 1
            else ("", "are", "they", "them", "have")
        )
        words = dict(zip(("s", "are", "they", "them", "have"), one, strict=True))
        text = template.format(grouped(names, self._last.parts), **words)
        return self.finding(min(self._since[name][0] for name in names), names, text)


def _family(name: str) -> str:
    return re.sub(r"\d+", "", name)
