"""Telling a fault once, from the rank on which it began.

Gradients are shared, so one rank's NaN is every rank's within the step. Each rank publishes what it
finds, and holds it back until the next step begins. By then the program's own collectives have made
sure that the others have published too, so nobody waits. NaN in a rank's own forward pass or loss
can have no other origin, and is told at once.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from fastev.checks import findings
from fastev.checks.findings import Finding
from fastev.checks.runner import QUIET_STEPS, live_checks
from fastev.checks.step_record import StepRecord
from fastev.watching.distributed.mailbox import Mailbox

_OUTLIER = 4


class _Claim(NamedTuple):
    finding: Finding
    age: int  # At which it was noticed.
    causes: Collection[str]
    depth: float  # How far into the rank's own pass it shows. Infinite if only in shared values.
    loss: float

    def order(self) -> tuple[float, ...]:
        kind = list(live_checks()).index(self.finding.kind)
        return self.age, kind, self.depth, -self.loss, self.finding.rank or 0

    def is_same(self, other: _Claim) -> bool:
        mine, theirs = self.finding, other.finding
        return mine.kind == theirs.kind and mine.where[0] == theirs.where[0]

    def explains(self, other: _Claim) -> bool:
        mine, theirs = self.finding, other.finding
        if mine.rank == theirs.rank:  # Its own runner has told them apart.
            return False
        near = abs(other.age - self.age) < QUIET_STEPS
        spreads = mine.kind == theirs.kind and live_checks()[mine.kind].sudden
        deeper = other.depth == math.inf or (mine.step == theirs.step and self.depth < other.depth)
        return self.is_same(other) or (near and (mine.kind in other.causes or (spreads and deeper)))


class Origins:
    """`mixes` says whether ranks exchange values within a pass. For `offset`, see `Peers`."""

    def __init__(
        self, mailbox: Mailbox, rank: int | None, mixes: bool, offset: Callable[[], int]
    ) -> None:
        self.held: list[tuple[int, _Claim]] = []  # Each with when it is due.
        self.now = 0
        """How many steps have begun."""
        self._mailbox, self._rank, self._mixes, self._offset = mailbox, rank, mixes, offset
        self._read = 0
        self._first: list[_Claim] = []  # Those that nothing explains.
        self._told: list[_Claim] = []

    def add(self, finding: Finding, record: StepRecord, causes: Collection[str], lag: int) -> None:
        """One of this rank's, which may be explained within `lag` steps."""
        depth = math.inf
        if live_checks()[finding.kind].fatal:
            calls = enumerate(record.calls)
            odd = [at for at, c in calls if c.layer in finding.where and not c.norm < math.inf]
            if odd or not math.isfinite(record.loss or 0):
                depth = min(odd, default=len(record.calls)) * self._mixes
        loss = abs(record.loss or 0)
        claim = _Claim(finding, record.age, causes, depth, loss if loss < math.inf else math.inf)
        sent = dataclasses.replace(finding, step=finding.step - self._offset())
        self._mailbox.publish([findings.encoded(sent).decode(), *claim[1:]])
        is_due = not depth or self._mailbox.joined() == 1
        self.held.append((self.now + lag * (not is_due), claim))

    def take(self, lag: int, everything: bool = False) -> list[tuple[Finding, bool]]:
        """What is to be told now, each with whether this rank is the one to warn of it.

        The first rank tells all origins. Any other tells those of what it has found itself.
        """
        for data, *rest in self._mailbox.notices(self._read):
            self._read += 1
            sent = findings.decoded(data)
            claim = _Claim(dataclasses.replace(sent, step=sent.step + self._offset()), *rest)
            if claim.finding.rank != self._rank:
                self.held.append((self.now + lag * bool(claim.depth), claim))
        age = max((one.age for due, one in self.held if everything or due <= self.now), default=-1)
        batch = sorted((one for _, one in self.held if one.age <= age), key=_Claim.order)
        self.held = [pair for pair in self.held if pair[1].age > age]
        found, is_first = [], not self._mailbox.rank
        for claim in batch:
            origin = next((one for one in self._first if one.explains(claim)), claim)
            if origin is claim:
                self._first.append(claim)
            is_own = claim.finding.rank == self._rank
            if (is_first or is_own) and origin not in self._told:
                self._told.append(origin)
                finding = self._placed(origin, batch)
                found.append((finding, is_first or finding.rank == self._rank))
        return found

    def _placed(self, origin: _Claim, batch: list[_Claim]) -> Finding:
        """What all ranks find alike has no rank, unless one's loss has leapt with it."""
        others = [one for one in batch if one is not origin and origin.is_same(one)]
        shared = origin.depth == math.inf and len(others) + 1 >= self._mailbox.size > 1
        check = live_checks()[origin.finding.kind]
        stands_out = all(origin.loss > _OUTLIER * one.loss for one in others)
        if shared and not (stands_out and check.sudden and not check.fatal):
            return dataclasses.replace(origin.finding, rank=None)
        return origin.finding
