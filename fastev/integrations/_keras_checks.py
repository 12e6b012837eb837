"""The checks of one `fit`: its losses are read here, and the rules judge what a source measures."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

from fastev.checks import nonfinite
from fastev.checks.findings import Finding
from fastev.checks.judge import Judge
from fastev.checks.pulse import Pulse
from fastev.outlet import Outlet
from fastev.runtime.diagnostics import warn

NONFINITE = "nonfinite"
_UNMEASURED = {"attention", "underflow"}


class Source(Protocol):
    """Each step is that of the current batch."""

    def before_batch(self, step: int, curious: bool) -> None: ...

    def after_batch(self, step: int, urgent: bool) -> Iterable[Pulse]:
        """With `urgent`, the loss has just broken, so nothing may be left for later."""

    def after_epoch(self, step: int, epoch: int) -> Iterable[Pulse]: ...


class Checks:
    def __init__(
        self,
        kinds: frozenset[str],
        source: Callable[[], Source | None],
        outlet: Outlet,
        findings: list[Finding],
    ) -> None:
        """`findings` may hold those of earlier fits, which are not told again."""
        self._judge = Judge(kinds - _UNMEASURED)
        self._outlet, self._findings = outlet, findings
        self._alert = NONFINITE in kinds  # Until the first such finding.
        self._losses: dict[str, float] = {}  # The last finite value of each.
        self._first_steps: list[int] = []
        self._epochs: list[int] = []
        self._source: Source | None
        with self._surviving():
            self._source = source()

    def begin_epoch(self, step: int, epoch: int) -> None:
        """`step` is that of its first batch."""
        self._first_steps.append(step)
        self._epochs.append(epoch)

    def before_batch(self, step: int) -> None:
        if self._source:
            with self._surviving():
                self._source.before_batch(step, self._judge.curious)

    def after_batch(self, step: int, logs: Mapping[str, Any]) -> None:
        broken = self._broken_loss(step, logs)
        if self._source:
            with self._surviving():
                self._see(self._source.after_batch(step, broken is not None))
        if broken:  # The rules come first, since they may know where it began.
            self._tell(broken)

    def end_epoch(self, step: int, epoch: int, logs: Mapping[str, Any]) -> None:
        if self._source:
            with self._surviving():
                self._see(self._source.after_epoch(step, epoch))
        if broken := self._broken_loss(step, logs):
            self._tell(broken)

    def conclude(self) -> None:
        with self._surviving():
            for finding in self._judge.conclude():
                self._tell(finding)

    def _see(self, pulses: Iterable[Pulse]) -> None:
        for pulse in pulses:
            for finding in self._judge.see(pulse):
                self._tell(finding, pulse)

    def _broken_loss(self, step: int, logs: Mapping[str, Any]) -> Finding | None:
        """Keras has made floats of them. Each is a mean over the epoch so far, so a NaN stays."""
        for name, value in logs.items() if self._alert else ():
            if "loss" not in name or not isinstance(value, float):
                continue
            if math.isfinite(value):
                self._losses[name] = value
            # A step of the user's own may give NaN for a loss that it has not measured yet.
            elif name in ("loss", "val_loss") or ("loss" not in logs and name in self._losses):
                return Finding(NONFINITE, step, (name,), self._describe(name, value))
        return None

    def _describe(self, name: str, value: float) -> str:
        what = "NaN" if math.isnan(value) else "infinite"
        last = self._losses.get(name)
        if name == "val_loss":
            return (
                f"val_loss is {what}, though the training loss is finite. Check the validation "
                "data, the moving statistics of BatchNormalization, and the epoch's last update."
            )
        if last is None:
            return f"{name} is {what} from the start. Check the data, the loss and loaded weights."
        return (
            f"{name} became {what}, from {last:.3g}. The usual causes are too high a learning "
            "rate, NaN in this batch or its targets, and a log or a division of 0."
        )

    def _tell(self, finding: Finding, pulse: Pulse | None = None) -> None:
        if finding.kind == NONFINITE:
            if not self._alert:
                return
            self._alert = False
        if any(
            (one.kind, one.where[0]) == (finding.kind, finding.where[0]) for one in self._findings
        ):
            return
        if begun := bisect.bisect_right(self._first_steps, finding.step):
            epoch = self._epochs[begun - 1] + 1  # As the progress bar counts.
            finding = dataclasses.replace(finding, message=f"epoch {epoch}: {finding.message}")
        self._findings.append(finding)
        warn(str(finding))
        with self._surviving():
            self._outlet.add_finding("", finding, nonfinite.broken_in("", pulse) if pulse else {})

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._source = None
            warn(f"only the loss is checked from here on: {type(error).__name__}: {error}")
