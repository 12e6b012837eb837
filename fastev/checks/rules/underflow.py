"""float16 gradients that are flushed to zero."""

from __future__ import annotations

from fastev.checks.findings import Finding
from fastev.checks.pulse import Pulse
from fastev.checks.rules.rule import Rule, Streak, listed

SMALLEST_NORMAL = 2.0**-14
ZEROS, SAMPLES, FROM_AGE = 0.5, 3, 4


class Underflow(Rule):
    """Zeros alone are what a ReLU gives too. Here all that is left is barely above them."""

    kind = "underflow"
    causes = ("dead_units", "saturated", "large_updates", "exploding")
    sampled = True

    def __init__(self) -> None:
        super().__init__()
        self._streak = Streak()

    def see(self, pulse: Pulse) -> Finding | None:
        zeros, flushed = {}, []
        for name, change in pulse.changes.items():
            part = pulse.parts[name]
            narrow = pulse.in_float16 or part.dtype == "float16"
            if narrow and part.is_matrix and change.zeros is not None:
                zeros[name] = change.zeros
                if change.zeros >= ZEROS and change.largest * pulse.scale < SMALLEST_NORMAL:
                    flushed.append(name)
        length = self._streak.note(flushed and 4 * len(flushed) >= len(zeros), pulse.step)
        if length < SAMPLES or pulse.age < FROM_AGE:
            return None
        flushed.sort(key=zeros.__getitem__, reverse=True)
        cure = (
            "Use a GradScaler" if pulse.scale == 1 else f"Raise the loss scale of {pulse.scale:g}"
        )
        return self.finding(
            self._streak.since,
            flushed,
            f"float16 gradients underflow in {listed(flushed)}: up to {zeros[flushed[0]]:.0%} are "
            f"zero, and the rest are below {SMALLEST_NORMAL:.1g}. {cure}, or use bfloat16.",
        )
