"""What the checks measure at a step. It is all that a rule sees."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fastev.inputs.arrays import Array


class Part(NamedTuple):
    """A parameter."""

    module: str
    layer: str  # The block that holds it or, outside the blocks, its module.
    shape: tuple[int, ...]
    dtype: str
    trainable: bool
    is_table: bool = False  # An embedding, of which a step touches few rows.

    @property
    def is_matrix(self) -> bool:
        """A leading axis of 1 is for broadcasting over a batch, as in a table of positions."""
        wide = sum(length > 1 for length in self.shape) > 1
        return wide and self.shape[0] > 1 and not self.is_table


class Call(NamedTuple):
    """A call of a block, or of a module outside the blocks. Calls are in the order of return."""

    layer: str
    size: int
    norm: float
    given: float | None  # The norm of its first input, if that was needed and could be had.

    @property
    def rms(self) -> float:
        return self.norm / math.sqrt(self.size)


class Change(NamedTuple):
    """What a step did to a sample of a parameter's values."""

    rms: float  # Before the step.
    digest: float  # It differs once the sample does.
    stepped: float | None  # The RMS of the update, if an optimizer stepped the parameter itself.
    lost: float | None  # The share of values with a gradient that did not move, likewise.
    zeros: float | None  # The share of zeros in the gradient, if there is one.
    largest: float  # Of the gradient's magnitudes.
    held: bool  # Whether a watched optimizer has the parameter, or a master copy of it.
    orphaned: bool  # Whether it has a gradient, and no optimizer in the process has it.

    @staticmethod
    def of(before: Array, after: Array | None, grad: Array | None, *custody: bool) -> Change:
        stepped = lost = zeros = None
        largest = 0.0
        if grad is not None:
            pushed = grad != 0
            count = int(np.count_nonzero(pushed))
            zeros, largest = 1 - count / grad.size, float(np.abs(grad).max())
        if after is not None:
            stepped = _rms(update := after - before)
            if grad is not None and count:
                lost = 1 - int(np.count_nonzero(update[pushed])) / count
        return Change(_rms(before), float(before.sum()), stepped, lost, zeros, largest, *custody)


class Units(NamedTuple):
    """The units, or channels, of an activation that feeds another layer."""

    curve: str  # "relu", "tanh" or "sigmoid".
    name: str
    where: tuple[str, ...]
    inputs: int  # How many values each unit had.
    shares: Array  # For each unit: whether it fired, for "relu", or how often it was at an end.


class Attention(NamedTuple):
    where: str
    spreads: Array  # For some queries of each head: the largest logit, less their mean.


@dataclasses.dataclass(slots=True)
class Pulse:
    step: int
    age: int  # How many steps were checked before it.
    parts: Mapping[str, Part]
    grads: dict[str, float]  # Norms, unscaled and before clipping.
    calls: Sequence[Call] = ()
    inputs: Sequence[float] = ()  # The norms of the model's inputs.
    whole: bool = True  # Whether `calls` has all that there were.
    scale: float = 1.0  # Of the loss.
    # Norms, which may be left out while all else is finite. Weights are as they were before the
    # step, and `running` names the buffers that its forward passes have changed.
    weights: Mapping[str, float] = dataclasses.field(default_factory=dict)
    buffers: Mapping[str, float] = dataclasses.field(default_factory=dict)
    running: frozenset[str] = frozenset()
    # Only some steps are sampled for these.
    changes: Mapping[str, Change] = dataclasses.field(default_factory=dict)
    units: Sequence[Units] = ()
    attention: Sequence[Attention] = ()
    used: frozenset[str] = frozenset()  # The parameters that the forward passes were seen to use.
    in_float16: bool = False
    rate: float | None = None  # The highest learning rate.
    norm: float = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.norm = total(self.grads.values())

    def grads_by_layer(self) -> dict[str, float]:
        return _by_name((self.parts[name].layer, norm) for name, norm in self.grads.items())

    def outputs_by_layer(self) -> dict[str, float]:
        return _by_name((call.layer, call.norm) for call in self.calls)


def total(norms: Iterable[float]) -> float:
    """The norm of several tensors together. Unlike `math.hypot`, it lets no infinity hide a NaN."""
    return math.sqrt(sum([norm * norm for norm in norms]))


def _by_name(named: Iterable[tuple[str, float]]) -> dict[str, float]:
    found: dict[str, list[float]] = {}
    for name, norm in named:
        found.setdefault(name, []).append(norm)
    return {name: total(norms) for name, norms in found.items()}


def _rms(values: Array) -> float:
    return math.sqrt(float(values @ values) / values.size)
