"""Running the rules, so that one cause gives one finding."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from fastev.checks.findings import KINDS, Finding
from fastev.checks.pulse import Pulse
from fastev.checks.rules.attention import AttentionLogits
from fastev.checks.rules.dead_units import DeadUnits
from fastev.checks.rules.exploding import Exploding
from fastev.checks.rules.large_updates import LargeUpdates
from fastev.checks.rules.lost_updates import LostUpdates
from fastev.checks.rules.nonfinite import Nonfinite
from fastev.checks.rules.rule import Rule
from fastev.checks.rules.saturated import Saturated
from fastev.checks.rules.spike import Spike
from fastev.checks.rules.underflow import Underflow
from fastev.checks.rules.untrained import Untrained
from fastev.checks.rules.vanishing import Vanishing

RULES: tuple[type[Rule], ...] = (  # Causes come before their consequences.
    LargeUpdates,
    Exploding,
    Spike,
    AttentionLogits,
    DeadUnits,
    Saturated,
    Underflow,
    Vanishing,
    LostUpdates,
    Untrained,
)
_QUIET_STEPS, _MOST_OF_A_KIND = 256, 4
"""A kind is told again only of another place, and once it has not held for so many steps."""
_SWELLING = 4
"""Outputs that have grown so much since the last sample bring the next one forward."""


def chosen_kinds(checks: Any, what: str = "checks") -> frozenset[str]:
    if isinstance(checks, bool):
        return frozenset(KINDS if checks else ())
    if not isinstance(checks, Iterable):
        raise TypeError(f"{what} takes a bool or a collection of kinds, got {checks!r}")
    kinds = frozenset([checks] if isinstance(checks, str) else checks)
    if unknown := kinds.difference(KINDS):
        raise ValueError(f"{what}: {min(map(repr, unknown))} is none of {', '.join(KINDS)}")
    return kinds


class Judge:
    def __init__(self, kinds: Collection[str]) -> None:
        self.nonfinite = Nonfinite()
        self.incident = False
        """Whether the last step began a NaN or was a spike, told or not."""
        self.curious = False
        self._kinds = kinds
        self._rules = [rule() for rule in RULES if rule.kind in kinds]
        self._frequent = [rule for rule in self._rules if not rule.sampled]
        self._held: dict[str, int] = {}  # The age at which each kind last held.
        self._told: dict[str, set[str]] = {}
        self._age = 0
        self._largest = math.inf  # The highest norm of an output, at the last sample.
        self._forerunner: Finding | None = None

    def see(self, pulse: Pulse) -> list[Finding]:
        self._age, self.incident, self.curious = pulse.age, False, False
        if finding := self.nonfinite.see(pulse):
            self.incident = finding.kind in self._kinds
            news = self.incident and self._is_news(self.nonfinite, finding)
            return [self._with_forerunner(finding)] if news else []
        if self.nonfinite.is_broken or not math.isfinite(pulse.norm):
            return []
        found = []
        suspected: set[str] = set()
        for rule in self._rules if pulse.changes else self._frequent:
            # A sampled rule will give its finding again, so it can wait for a possible cause.
            finding = rule.see(pulse)
            if finding and not (rule.sampled and suspected.intersection(rule.causes)):
                self.incident |= isinstance(rule, Spike)
                found += [finding] * self._is_news(rule, finding)
            if rule.curious or (finding and suspected):
                suspected.add(rule.kind)
        largest = max([call.norm for call in pulse.calls if call.norm < math.inf], default=0.0)
        if pulse.changes:
            self._largest = largest
        self.curious = bool(suspected) or largest > _SWELLING * self._largest
        return found

    def conclude(self) -> Iterator[Finding]:
        for rule in () if self.nonfinite.is_broken else self._rules:
            if (finding := rule.conclude()) and self._is_news(rule, finding):
                yield finding

    def _is_news(self, rule: Rule, finding: Finding) -> bool:
        explained = any(map(self._holds, rule.causes))
        # These two give each fault once, whatever else is wrong.
        goes_on = self._holds(rule.kind) and not isinstance(rule, Nonfinite | Untrained)
        self._held[rule.kind] = self._age
        told = self._told.setdefault(rule.kind, set())
        if explained or goes_on or finding.where[0] in told or len(told) >= _MOST_OF_A_KIND:
            return False
        told.add(finding.where[0])
        if isinstance(rule, LargeUpdates | Exploding):
            self._forerunner = finding
        return True

    def _with_forerunner(self, finding: Finding) -> Finding:
        """NaN is always told, since it ends a run, but with its likely cause."""
        if not ((cause := self._forerunner) and self._holds(cause.kind)):
            return finding
        seen = finding.message.partition(". ")[0]
        message = (
            f"{seen}. It follows from the {cause.kind} finding of step {cause.step}, most likely."
        )
        return dataclasses.replace(finding, message=message)

    def _holds(self, kind: str) -> bool:
        return self._age - self._held.get(kind, -_QUIET_STEPS) < _QUIET_STEPS
