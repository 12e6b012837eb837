"""Making known what the checks find and cover: as warnings, in the run and to the user."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fastev.checks import coverage, findings
from fastev.checks.findings import Finding
from fastev.checks.runner import Runner
from fastev.outlet import Outlet
from fastev.runtime.diagnostics import warn

if TYPE_CHECKING:
    from fastev.watching.distributed.mailbox import Mailbox


@dataclasses.dataclass
class Announcer:
    runner: Runner
    outlet: Outlet | None
    prefix: str = ""  # Without its slash.
    rank: int | None = None  # Where there are several.
    mailbox: Mailbox | None = None  # Where the first of them writes for all.
    on_finding: Callable[[Finding], object] | None = None
    is_first_watcher: Callable[[], bool] = lambda: True  # Others of the model stay silent.
    findings: list[Finding] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self._undelivered = collections.deque[Finding]()
        self._stored: set[tuple[str, int, tuple[str, ...]]] = set()

    def announce(self, finding: Finding) -> None:
        finding = dataclasses.replace(finding, rank=self.rank, prefix=self.prefix)
        self.findings.append(finding)
        self._undelivered.append(finding)
        if self.is_first_watcher():
            warn(str(finding))
        if self.outlet:
            self._store(finding)
        elif self.mailbox:
            self.mailbox.post({"finding": findings.encoded(finding).decode()})

    def deliver(self) -> None:
        """Call the user's function, which may raise."""
        while self._undelivered:
            finding = self._undelivered.popleft()
            if self.on_finding:
                self.on_finding(finding)

    def store_coverage(self, step: int) -> None:
        """That of the steps since the last time."""
        taken = self.runner.coverage.take()
        entries = [dataclasses.replace(one, rank=self.rank, prefix=self.prefix) for one in taken]
        if entries and self.outlet and self.is_first_watcher():
            self.outlet.add_coverage(entries, step)
        elif entries and self.mailbox:
            self.mailbox.post({"coverage": coverage.encoded(entries).decode(), "step": step})

    def receive(self, message: dict[str, Any]) -> None:
        """On the rank that writes, store what another has posted."""
        if "finding" in message and self._store(finding := findings.decoded(message["finding"])):
            self.findings.append(finding)
        if "coverage" in message and self.outlet:
            self.outlet.add_coverage(coverage.decoded(message["coverage"]), message["step"])

    def _store(self, finding: Finding) -> bool:
        """Ranks with the same gradients find the same."""
        key = finding.kind, finding.step, finding.where
        if key in self._stored:
            return False
        self._stored.add(key)
        if self.outlet and self.is_first_watcher():
            self.outlet.add_finding(finding)
        return True
