"""How gradients and activations change from a model's first layers to its last."""

from __future__ import annotations

from typing import NamedTuple

from fastev.health.pulse import Call, Pulse

LEAST_MATRICES = 4


class Ends(NamedTuple):
    """The largest gradient among the first quarter of the weight matrices, and among the last."""

    first: str
    front: float
    last: str
    back: float


def ends(pulse: Pulse) -> Ends | None:
    order = {call.layer: at for at, call in reversed(list(enumerate(pulse.calls)))}
    names = [name for name, part in pulse.parts.items() if part.is_matrix and name in pulse.grads]
    if len(names) < LEAST_MATRICES:
        return None
    if all(pulse.parts[name].layer in order for name in names):
        names.sort(key=lambda name: order[pulse.parts[name].layer])
    quarter = len(names) // 4
    front, back = (_largest(pulse, end, names) for end in (names[:quarter], names[-quarter:]))
    return Ends(pulse.parts[names[0]].module, front, pulse.parts[names[-1]].module, back)


def _largest(pulse: Pulse, end: list[str], names: list[str]) -> float:
    """A block counts whole, since some of its parts, such as the queries, have tiny gradients."""
    parts = pulse.parts
    layers, modules = {parts[name].layer for name in end}, {parts[name].module for name in end}
    beside = [
        one for one in names if parts[one].layer in layers and parts[one].module not in modules
    ]
    return max(pulse.grads[name] for name in end + beside)


def outputs(pulse: Pulse) -> list[Call]:
    """The calls with a size to compare: no loss, no mask, and nothing that is still zero."""
    return [call for call in pulse.calls if call.size > 1 and 0 < call.norm < float("inf")]
