from __future__ import annotations

from typing import Any, ClassVar

from fastev.checks.base import GRADIENTS, SAMPLE, Check, Probe, Streak, listed
from fastev.checks.events import ModuleInfo, Pass
from fastev.checks.findings import Finding
from fastev.checks.step_record import StepRecord

SMALLEST_NORMAL = 2.0**-14
ZEROS, SAMPLES, FROM_AGE = 0.5, 3, 4


class Float16Probe(Probe):
    """Under autocast, the parameters' own dtype does not show it."""

    def post_module(self, forward: Pass, module: ModuleInfo, args: Any, output: Any) -> None:
        if forward.training and str(getattr(output, "dtype", "")).endswith(".float16"):
            self.found["float16"] = True


class Underflow(Check):
    """float16 gradients are flushed to zero.

    It is found when, in a quarter of the matrices, half of the gradient is zero and the rest is
    subnormal, for three samples. Zeros alone are what a ReLU gives too.

    Cure: Use a `GradScaler`, or bfloat16.

    False alarms: A run that has converged.

    Bad:
        with torch.autocast("cpu", torch.float16, cache_enabled=False):
            train(mlp(), factor=1e-6)

    Good:
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            train(mlp(), factor=1e-6)
    """

    kind = "underflow"
    needs: ClassVar = GRADIENTS | SAMPLE
    probe = Float16Probe
    causes = ("dead_units", "saturated", "large_updates", "exploding")

    def __init__(self) -> None:
        super().__init__()
        self._streak = Streak()

    def see(self, record: StepRecord) -> Finding | None:
        zeros, flushed = {}, []
        for name, change in record.changes.items():
            info = record.parameters[name]
            narrow = record.probed.get("float16") or info.dtype == "float16"
            if narrow and info.is_matrix and change.zeros is not None:
                zeros[name] = change.zeros
                if change.zeros >= ZEROS and (change.largest or 0) * record.scale < SMALLEST_NORMAL:
                    flushed.append(name)
        length = self._streak.note(flushed and 4 * len(flushed) >= len(zeros), record.step)
        if length < SAMPLES or record.age < FROM_AGE:
            return None
        flushed.sort(key=zeros.__getitem__, reverse=True)
        cure = (
            "Use a GradScaler" if record.scale == 1 else f"Raise the loss scale of {record.scale:g}"
        )
        return self.finding(
            self._streak.since,
            flushed,
            f"float16 gradients underflow in {listed(flushed)}: up to {zeros[flushed[0]]:.0%} are "
            f"zero, and the rest are below {SMALLEST_NORMAL:.1g}. {cure}, or use bfloat16.",
            zeros=zeros[flushed[0]],
        )
