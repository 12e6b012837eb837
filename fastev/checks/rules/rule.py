"""What rules have in common."""

from __future__ import annotations

import abc
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import ClassVar

from fastev.checks.findings import Finding
from fastev.checks.pulse import Pulse


class Rule(abc.ABC):
    """Sees the steps in order, and gives a finding whenever it holds. `Judge` drops the repeats."""

    kind: ClassVar[str]
    causes: tuple[str, ...] = ()
    """The kinds of which this one is a usual consequence."""
    sampled: ClassVar[bool] = False
    """Whether it needs only the steps that are sampled."""

    def __init__(self) -> None:
        self.curious = False
        """Whether it wants the next step sampled."""

    @abc.abstractmethod
    def see(self, pulse: Pulse) -> Finding | None: ...

    def conclude(self) -> Finding | None:
        """What can be said only once no more steps will come."""
        return None

    def finding(self, step: int, where: Iterable[str], message: str) -> Finding:
        return Finding(self.kind, step, tuple(dict.fromkeys(where)), message)


class Streak:
    """Counts how many times in a row something has been seen."""

    def __init__(self) -> None:
        self.length = self.since = 0

    def note(self, seen: object, step: int) -> int:
        if not self.length:
            self.since = step
        self.length = self.length + 1 if seen else 0
        return self.length


def named(name: str) -> str:
    """A module of a `Sequential` would look like a number."""
    return f"layer {name}" if re.fullmatch(r"[\d.#]+", name) else name


def listed(names: Sequence[str], most: int = 3) -> str:
    names = list(map(named, names))
    shown = [*names[:most], f"{len(names) - most} more"] if len(names) > most else names
    return f"{', '.join(shown[:-1])} and {shown[-1]}" if shown[1:] else shown[0]


def grouped(names: Sequence[str], among: Iterable[str]) -> str:
    """Parameters, by a glob if one matches exactly those."""
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    stem = "".join(f"{one[0]}." for one in itertools.takewhile(lambda x: len({*x}) == 1, levels))
    if len(names) > 1 and sum(name.startswith(stem) for name in among) == len(names):
        return f"{stem}* ({len(names)} parameters)" if stem else f"all {len(names)} parameters"
    return listed(names)
