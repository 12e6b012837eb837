"""Gradients or activations that shrink by orders of magnitude, with depth or with time."""

from __future__ import annotations

from fastev.checks.findings import Finding
from fastev.checks.pulse import Pulse
from fastev.checks.rules import depth
from fastev.checks.rules.rule import Rule, Streak, named

GRADIENTS, ACTIVATIONS, WITH_TIME = 1e-3, 1e-5, 1e-4
ON_THE_WAY, LEAST_MATRICES = 0.1, 4
"""One cliff, with level ground before it, is a head or a gate that starts near zero on purpose."""
SAMPLES, FROM_AGE = 3, 16
"""What starts at or near zero on purpose has grown by then."""


class Vanishing(Rule):
    kind = "vanishing"
    causes = ("dead_units", "saturated", "underflow", "large_updates", "exploding")
    sampled = True

    def __init__(self) -> None:
        super().__init__()
        self._streak = Streak()
        self._first: dict[str, float] = {}

    def see(self, pulse: Pulse) -> Finding | None:
        seen = self._with_time(pulse) or _of_gradients(pulse) or _of_activations(pulse)
        if self._streak.note(seen, pulse.step) < SAMPLES or pulse.age < FROM_AGE or not seen:
            return None
        return self.finding(self._streak.since, *seen)

    def _with_time(self, pulse: Pulse) -> tuple[list[str], str] | None:
        """Only of activations, since gradients shrink as any run converges."""
        sizes = {call.layer: call.rms for call in depth.outputs(pulse)}
        self._first = sizes | self._first
        shrunk = [layer for layer, rms in sizes.items() if rms < WITH_TIME * self._first[layer]]
        if 2 * len(shrunk) <= len(sizes):
            return None
        return shrunk, (
            f"activations have collapsed: the RMS of {named(shrunk[0])}'s output has gone from "
            f"{self._first[shrunk[0]]:.3g} to {sizes[shrunk[0]]:.3g}. The usual cause is far too "
            "much weight decay, or another penalty that outweighs the loss."
        )


def _of_gradients(pulse: Pulse) -> tuple[list[str], str] | None:
    found = depth.ends(pulse, LEAST_MATRICES)
    if not (found and 0 < found.front < min(GRADIENTS * found.back, ON_THE_WAY * found.middle)):
        return None
    return [found.first], (
        f"gradients vanish with depth: their norm is {found.back:.3g} near {named(found.last)}, "
        f"but {found.front:.3g} near {named(found.first)}, so the first layers barely learn. Use "
        "residual connections or normalisation, or an initialisation that suits the activation."
    )


def _of_activations(pulse: Pulse) -> tuple[list[str], str] | None:
    calls = depth.outputs(pulse)
    late = calls[len(calls) * 3 // 4 :]
    if len(calls) < 4 or max(call.rms for call in late) >= ACTIVATIONS * min(calls[0].rms, 1):
        return None
    faint = next(call for call in calls if call.rms < ACTIVATIONS**0.5 * calls[0].rms)
    return [faint.layer, late[-1].layer], (
        f"activations vanish with depth: their RMS is {depth.course(calls[0], faint, late[-1])}. "
        "The weights start too small: use an initialisation that keeps the variance, or normalise."
    )
