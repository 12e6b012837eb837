"""How gradients and activations change from a model's first layers to its last."""

from __future__ import annotations

from typing import NamedTuple

from fastev.checks.pulse import Call, Pulse
from fastev.checks.rules.rule import listed, named


class Ends(NamedTuple):
    """The largest gradient in the first quarter of the weight matrices, the last, and between."""

    first: str
    front: float
    last: str
    back: float
    middle: float


def ends(pulse: Pulse, least_matrices: int) -> Ends | None:
    order = {call.layer: at for at, call in reversed(list(enumerate(pulse.calls)))}
    names = [name for name, part in pulse.parts.items() if part.is_matrix and name in pulse.grads]
    if len(names) < least_matrices:
        return None
    if all(pulse.parts[name].layer in order for name in names):
        names.sort(key=lambda name: order[pulse.parts[name].layer])
    quarter = max(len(names) // 4, 1)
    front, back = (_largest(pulse, end, names) for end in (names[:quarter], names[-quarter:]))
    middle = max([pulse.grads[name] for name in names[quarter:-quarter]], default=0.0)
    return Ends(pulse.parts[names[0]].module, front, pulse.parts[names[-1]].module, back, middle)


def _largest(pulse: Pulse, end: list[str], names: list[str]) -> float:
    """A block counts whole, since some of its parts, such as the queries, have tiny gradients."""
    parts = pulse.parts
    layers, modules = {parts[name].layer for name in end}, {parts[name].module for name in end}
    beside = [
        one for one in names if parts[one].layer in layers and parts[one].module not in modules
    ]
    return max(pulse.grads[name] for name in end + beside)


def course(*calls: Call) -> str:
    return listed([f"{call.rms:.3g} after {named(call.layer)}" for call in dict.fromkeys(calls)])


def outputs(pulse: Pulse) -> list[Call]:
    """The calls with a size to compare: no loss, no mask, and nothing that is still zero.

    What has no parameters may be filling in a mask, or converting to the targets' units.
    """
    layers = {part.layer for part in pulse.parts.values()}
    calls = [call for call in pulse.calls if call.layer in layers] or pulse.calls
    return [call for call in calls if call.size > 1 and 0 < call.norm < float("inf")]
