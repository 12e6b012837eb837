"""What went wrong, where and when, and how that is stored."""

from __future__ import annotations

import dataclasses
import json

KINDS = (
    "nonfinite",
    "spike",
    "untrained",
    "lost_updates",
    "large_updates",
    "dead_units",
    "saturated",
    "vanishing",
    "exploding",
    "underflow",
    "attention",
)


@dataclasses.dataclass(frozen=True)
class Finding:
    """A fault in training.

    Attributes:
        kind: The rule that found it, such as "nonfinite" or "spike".
        step: Where it happened, which may be before it was noticed.
        where: Names of modules or parameters, the most to blame first.
        message: What was seen, with numbers, and what usually causes it.
    """

    kind: str
    step: int
    where: tuple[str, ...]
    message: str

    def __str__(self) -> str:
        return f"step {self.step}: {self.message}"


def encoded(finding: Finding) -> bytes:
    """A JSON object of its fields. A later release may add others."""
    return json.dumps(dataclasses.asdict(finding)).encode()


def decoded(data: bytes) -> Finding:
    fields = json.loads(data)
    where = tuple(map(str, fields["where"]))
    return Finding(str(fields["kind"]), int(fields["step"]), where, str(fields["message"]))
