"""Gradients or activations that grow by orders of magnitude, with depth or with time."""

from __future__ import annotations

import statistics

from fastev.checks.findings import Finding
from fastev.checks.pulse import Pulse, total
from fastev.checks.rules import depth
from fastev.checks.rules.rule import Rule, Streak, named

GROWTH, HUGE = 1e3, 1e3
"""Both are needed, since what starts tiny grows as much on its way to an ordinary size."""
MIDWAY = 1e5
"""For activations that a final norm brings down again. A language model's reach thousands."""
TARGETS = 10
"""Large targets show in the first gradient, and outputs may grow to so many times its norm."""
SAMPLES, START = 2, 3


class Exploding(Rule):
    kind = "exploding"
    causes = ("large_updates",)
    sampled = True

    def __init__(self) -> None:
        super().__init__()
        self._streak = Streak()
        self._norms: list[float] = []
        self._first: dict[str, float] = {}
        self._early = True

    def see(self, pulse: Pulse) -> Finding | None:
        seen = self._with_time(pulse) or self._with_depth(pulse)
        length = self._streak.note(seen, pulse.step)
        self._early &= bool(seen) or pulse.age < START
        # A spike is over in a step or two, so growth with time must last longer than that.
        wanted = SAMPLES if pulse.age < SAMPLES else 2 * SAMPLES
        self.curious = 0 < length < wanted
        return self.finding(self._streak.since, *seen) if seen and length >= wanted else None

    def _with_depth(self, pulse: Pulse) -> tuple[list[str], str] | None:
        """It is put down to how the weights start, so it must be there from the start."""
        return (_of_activations(pulse) or _of_gradients(pulse)) if self._early else None

    def _with_time(self, pulse: Pulse) -> tuple[list[str], str] | None:
        cure = "Lower the learning rate, and look for a loss that has no lower bound."
        sizes = {call.layer: call.rms for call in depth.outputs(pulse)}
        self._first = sizes | self._first
        huge = max([HUGE, *(TARGETS * norm for norm in self._norms[:1])])
        if grown := [one for one in sizes if sizes[one] > max(GROWTH * self._first[one], huge)]:
            return grown, (
                f"activations explode: the RMS of {named(grown[0])}'s output has gone from "
                f"{self._first[grown[0]]:.3g} to {sizes[grown[0]]:.3g}. {cure}"
            )
        if len(self._norms) < START:
            self._norms += [pulse.norm] * bool(pulse.norm)
            return None
        # Gradients grow with the network's gain, which large targets raise as far as their size.
        start = statistics.median(self._norms)
        if pulse.norm > max(GROWTH * start, HUGE, start * start):
            layers = pulse.grads_by_layer()
            leading = max(layers, key=layers.__getitem__)
            return [leading], (
                f"gradients explode: their norm has gone from {start:.3g} to {pulse.norm:.3g}, "
                f"most of it in {named(leading)}. {cure}"
            )
        return None


def _of_activations(pulse: Pulse) -> tuple[list[str], str] | None:
    if not (calls := depth.outputs(pulse)):
        return None
    first, peak = calls[0], max(calls, key=lambda call: call.rms)
    # The first layer may be deep itself, as a recurrent one is, so its input counts too.
    given = min(first.norm, total(pulse.inputs) or first.norm) / first.size**0.5
    base = max(given, HUGE / GROWTH)
    if calls[-1].rms <= GROWTH * base and peak.rms <= MIDWAY * base:
        return None
    swollen = next(call for call in calls if call.rms > GROWTH**0.5 * base)
    return [swollen.layer, peak.layer], (
        f"activations explode with depth: their RMS is {depth.course(first, swollen, peak)}. The "
        "weights start too large: use an initialisation that keeps the variance, or normalise."
    )


def _of_gradients(pulse: Pulse) -> tuple[list[str], str] | None:
    found = depth.ends(pulse, 2)
    if not (found and found.back and found.front > max(GROWTH * found.back, HUGE)):
        return None
    return [found.first], (
        f"gradients explode with depth: their norm is {found.back:.3g} near {named(found.last)}, "
        f"but {found.front:.3g} near {named(found.first)}. Use residual connections or smaller "
        "weights."
    )
