"""The list of runs, what is true of each, and the rule that splits them in two."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

HALVES = ("tuning", "held-out")
ROOT = ""  # The model's own name in `named_modules`.


@dataclass(frozen=True)
class Run:
    """A training program, which takes a `Trial` and returns a curve on which lower is better.

    Attributes:
        kind: The kind of finding that is right, or None for a healthy run.
        places: The culprit, under each name that is acceptable. Empty if it is the whole model.
        begins: The step at which the fault begins, counted from 0.
        evidence: Given a `Probe`, whether the fault occurred, and the figure that says so.
    """

    program: Callable
    half: str
    kind: str | None = None
    places: tuple[str, ...] = ()
    begins: int = 0
    evidence: Callable | None = None
    pretrained: bool = False

    @property
    def name(self) -> str:
        return f"{self.kind or 'healthy'}/{self.program.__name__}"

    def is_found_by(self, finding) -> bool:
        """A finding from before the fault began is about something else."""
        if finding.kind != self.kind or finding.step < self.begins:
            return False
        blamed = finding.where[0].removesuffix(".*") if finding.where else ROOT
        return not self.places or any(
            f"{blamed}.".startswith(f"{place}.") or f"{place}.".startswith(f"{blamed}.")
            for place in self.places
        )


RUNS: list[Run] = []


def _register(kind, **facts):
    """The runs of each kind take turns between the halves, so add new ones after the old."""

    def add(program):
        earlier = sum(run.kind == kind for run in RUNS)
        RUNS.append(Run(program, HALVES[earlier % 2], kind, **facts))
        return program

    return add


def fault(kind, evidence, *places, begins=0):
    return _register(kind, evidence=evidence, places=places, begins=begins)


def healthy(program):
    return _register(None)(program)


def healthy_fine_tune(program):
    return _register(None, pretrained=True)(program)


def learns(curve):
    """Whether the last tenth of a curve lies at least 10% below its start."""
    tenth = max(3, len(curve) // 10)
    start, end = fmean(curve[:tenth]), fmean(curve[-tenth:])
    return end < 0.9 * start, f"from {start:.3g} to {end:.3g}"
