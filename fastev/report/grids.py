"""The numbers behind the heat maps. Thinning merges neighbouring steps, and drops none."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastev.checks.base import Curve
from fastev.histogram import Histogram
from fastev.histogram.edges import DEFAULT
from fastev.inputs.arrays import Array
from fastev.report.curves import group_starts

ABSENT = -1.0
"""In place of a size that was not logged."""

_MAGNITUDES = DEFAULT.values[DEFAULT.values > 0][:-1:4]
ROW_EDGES = np.concatenate([-_MAGNITUDES[::-1], _MAGNITUDES])
"""Every fourth default edge, so rows hold exact counts. The middle row is all within 1e-12 of 0."""
_ROW_STARTS = np.append(0, DEFAULT.values.searchsorted(ROW_EDGES[1:-1]))

LEVELS, LEVELS_A_DECADE = 40, 4
"""A share of 1 has the top level, 0 has level 0, and even one value in a trillion has level 1."""


class Columns(NamedTuple):
    """The first and last logged step in each column."""

    first: Array
    last: Array


class Distribution(NamedTuple):
    """`levels` has a row for each of `ROW_EDGES`' buckets from `lowest` on."""

    columns: Columns
    lowest: int
    levels: Array
    broken: Array


def _columns(steps: Array, most: int) -> tuple[Array, Columns]:
    starts = group_starts(len(steps), most)
    return starts, Columns(steps[starts], steps[np.append(starts[1:], len(steps)) - 1])


def _all_steps(curves: Iterable[Curve]) -> Array:
    distinct = {curve.steps.tobytes(): curve.steps for curve in curves}
    return np.unique(np.concatenate(list(distinct.values())))


def sizes(curves: Sequence[Curve], most: int) -> tuple[Columns, Array]:
    """A row for each curve. A cell is the largest of its steps' values, or NaN if one is."""
    _, columns = _columns(_all_steps(curves), most)
    cells = np.full((len(curves), len(columns.first)), ABSENT)
    with np.errstate(invalid="ignore"):
        for row, curve in zip(cells, curves, strict=True):
            np.maximum.at(row, columns.last.searchsorted(curve.steps), curve.values)
    return columns, cells


def incidents(curves: Iterable[Curve]) -> Iterator[tuple[int, int]]:
    """The first and last step of each stretch that has no long gap."""
    steps = _all_steps(curves)
    strides = np.diff(steps)
    usual = np.median(strides) if len(strides) else 0
    cuts = np.flatnonzero(strides > 4 * usual) + 1
    for begin, end in itertools.pairwise([0, *cuts, len(steps)]):
        yield int(steps[begin]), int(steps[end - 1])


def rms(histogram: Histogram) -> float:
    """Not finite if it shows a sign of such values, as other writers' histograms do."""
    if math.isnan(histogram.edges[-1]):
        return math.nan
    return math.sqrt(abs(histogram.sum_squares) / histogram.num) if histogram.num else ABSENT


def _row_counts(histogram: Histogram) -> Array:
    """Another writer's bucket is shared out evenly between the rows that it overlaps."""
    edges = histogram.edges
    if edges is DEFAULT.values:
        return np.add.reduceat(histogram.counts, _ROW_STARTS)
    if histogram.min <= histogram.max:
        edges = np.minimum(np.maximum(edges, histogram.min), histogram.max)
    if not len(histogram.counts):
        return np.zeros(len(ROW_EDGES) - 1)
    below = np.zeros(len(edges))
    np.cumsum(histogram.counts, out=below[1:])
    at_edges = np.interp(ROW_EDGES, edges, below)
    at_edges[0], at_edges[-1] = 0, below[-1]
    counts: Array = at_edges[1:] - at_edges[:-1]
    return counts


def distribution(
    steps: Array, histograms: Iterable[Histogram], broken: Array, most: int, cells: int
) -> Distribution:
    """At most `most` columns and about `cells` cells, each the share of its column's values."""
    counts = np.zeros((min(len(steps), most), len(ROW_EDGES) - 1))
    starts, fine = _columns(steps, most)
    column = starts.searchsorted(np.arange(len(steps)), "right") - 1
    for at, histogram in zip(column.tolist(), histograms, strict=True):
        counts[at] += _row_counts(histogram)
    counts = np.nan_to_num(counts, posinf=0, neginf=0)
    used = np.flatnonzero((counts > 0).any(axis=0))
    lowest, end = (int(used[0]), int(used[-1]) + 1) if len(used) else (0, 1)
    merged = group_starts(len(counts), max(cells // (end - lowest), 1))
    counts = np.add.reduceat(counts[:, lowest:end], merged)
    with np.errstate(all="ignore"):
        decades = np.log10(counts / counts.sum(axis=1, keepdims=True))
        levels = np.clip(np.round(LEVELS + LEVELS_A_DECADE * decades), 1, LEVELS)
    return Distribution(
        Columns(fine.first[merged], np.maximum.reduceat(fine.last, merged)),
        lowest,
        np.where(counts > 0, levels, 0).astype(np.uint8).T,
        np.logical_or.reduceat(broken, starts[merged]),
    )
