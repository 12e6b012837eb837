"""How gradients and activations change from a model's first layers to its last."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from fastev.checks.base import listed, named
from fastev.checks.step_record import Call, StepRecord

Seen: TypeAlias = tuple[list[str], str, float, float]
"""Where, the message, and the size at the start and at the end."""


class Ends(NamedTuple):
    """The largest gradient in the first quarter of the weight matrices, the last, and between."""

    first: str
    front: float
    last: str
    back: float
    middle: float


def ends(record: StepRecord, least_matrices: int) -> Ends | None:
    order = {call.layer: at for at, call in reversed(list(enumerate(record.calls)))}
    names = [
        name for name, info in record.parameters.items() if info.is_matrix and name in record.grads
    ]
    if len(names) < least_matrices:
        return None
    if all(record.parameters[name].layer in order for name in names):
        names.sort(key=lambda name: order[record.parameters[name].layer])
    quarter = max(len(names) // 4, 1)
    front, back = (_largest(record, end, names) for end in (names[:quarter], names[-quarter:]))
    middle = max([record.grads[name] for name in names[quarter:-quarter]], default=0.0)
    return Ends(
        record.parameters[names[0]].module, front, record.parameters[names[-1]].module, back, middle
    )


def _largest(record: StepRecord, end: list[str], names: list[str]) -> float:
    """A block counts whole, since some of its parts, such as the queries, have tiny gradients."""
    parameters = record.parameters
    layers, modules = (
        {parameters[name].layer for name in end},
        {parameters[name].module for name in end},
    )
    beside = [
        one
        for one in names
        if parameters[one].layer in layers and parameters[one].module not in modules
    ]
    return max(record.grads[name] for name in end + beside)


def course(*calls: Call) -> str:
    return listed([f"{call.rms:.3g} after {named(call.layer)}" for call in dict.fromkeys(calls)])


def outputs(record: StepRecord) -> list[Call]:
    """The calls with a size to compare: no loss, no mask, and nothing that is still zero.

    What has no parameters may be filling in a mask, or converting to the targets' units.
    """
    layers = {info.layer for info in record.parameters.values()}
    calls = [call for call in record.calls if call.layer in layers] or record.calls
    return [call for call in calls if call.size > 1 and 0 < call.norm < float("inf")]
