"""The numbers that follow from a logged step's histograms."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from typing import TypeAlias

from fastev.checks import tags
from fastev.checks.tags import GRADS, UPDATES, WEIGHTS, Key
from fastev.histogram import Histogram
from fastev.histogram.edges import DEFAULT

StepHistograms: TypeAlias = Mapping[Key, Histogram]
"""In the order in which the tensors were first seen."""


def _edge_below(value: float) -> int:
    return int(DEFAULT.values.searchsorted(value)) - 1


_UNSATURATED = {
    "tanh": slice(_edge_below(-1.0) + 1, _edge_below(1.0)),  # From -0.917 to 0.917.
    "sigmoid": slice(_edge_below(0.09), _edge_below(1.0)),  # From 0.085 to 0.917.
}


def scalars(found: StepHistograms, hidden: Collection[str]) -> Iterator[tuple[str, float]]:
    """Tags and values, for all but the `hidden` kinds. They are of all values, finite or not."""
    grads = []
    for key, one in found.items():
        kind, name, curve = key
        if kind in hidden:
            continue
        squares = _squares(one)
        if kind == GRADS:
            grads.append(squares)
        if not (size := one.num + one.nans + one.infs):
            continue
        if kind != UPDATES:
            yield f"{tags.RMS}{kind}/{name}", math.sqrt(squares / size)
        elif (weight := found.get(Key(WEIGHTS, name))) and (whole := _squares(weight)):
            yield tags.UPDATE_RATIO + name, math.sqrt(squares / whole)
        if curve == "relu":
            yield tags.ZEROS + name, one.zeros / size
        elif curve:
            yield tags.SATURATED + name, (one.num - one.counts[_UNSATURATED[curve]].sum()) / size
    if grads:
        yield tags.GRAD_NORM, math.sqrt(sum(grads))


def _squares(one: Histogram) -> float:
    return math.nan if one.nans else math.inf if one.infs else one.sum_squares
