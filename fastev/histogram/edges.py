"""Bucket edges, and what the `bins` argument means."""

from __future__ import annotations

import math
import operator
from typing import Any, TypeAlias

import numpy as np

from fastev.inputs.arrays import Array, describe, to_reals
from fastev.runtime.arithmetic import in_default_mode

MAX_BUCKETS = 1_000_000
FINE_BUCKETS = 129
NARROW_RATIO, NARROW_RANGE = 8, (1e-30, 1e30)
RULES = ("auto", "doane", "fd", "rice", "scott", "sqrt", "stone", "sturges")


class Edges:
    """Sorted float64 edges. Bucket `i` holds `thresholds[i] <= x < thresholds[i + 1]`.

    Thresholds are the edges, but for one that is raised by a last digit because `np.histogram`
    closes its last bucket on the right.
    """

    def __init__(self, values: Array, *, closed: int = -1, even: bool = False) -> None:
        values.flags.writeable = False
        self.values = values
        self.even = even
        self._closed = closed
        self._thresholds: dict[int, Array] = {}

    def __len__(self) -> int:
        return len(self.values) - 1

    @in_default_mode
    def thresholds(self, dtype: np.dtype[Any]) -> Array:
        """Thresholds of float32 or float64, with which that type compares as float64 would."""
        found = self._thresholds.get(dtype.itemsize)
        if found is None:
            with np.errstate(all="ignore"):
                exact = self.values.copy()
                exact[self._closed] = np.nextafter(exact[self._closed], np.inf)
                found = exact.astype(dtype)
                np.nextafter(found, dtype.type(np.inf), out=found, where=found < exact)
            self._thresholds[dtype.itemsize] = found
        return found


Bins: TypeAlias = Edges | int | str
"""Fixed edges, a number of equal buckets over the data's range, or the name of a numpy rule."""


@in_default_mode
def _default_edges() -> Edges:
    positive, ratio = [float("1e-12")], float("1.1")  # A literal is rounded in the importer's mode.
    while positive[-1] * ratio < 1e20:
        positive.append(positive[-1] * ratio)
    side = np.array([*positive, np.inf])
    return Edges(np.concatenate([-side[::-1], [0.0], side]), closed=-2)


DEFAULT = _default_edges()
"""TensorBoard's 1,549 edges, 10% apart, with an unbounded outer bucket at each end."""


@in_default_mode
def parse_bins(bins: Any) -> Bins:
    """Check a `bins` argument."""
    if isinstance(bins, str):
        if bins == "tensorflow":
            return DEFAULT
        if bins not in RULES:
            raise ValueError(f"bins={bins!r} is none of 'tensorflow', {str(RULES)[1:-1]}")
        return bins
    if isinstance(bins, Edges):
        return bins
    given = to_reals(bins)
    if given.ndim == 0 and given.dtype.kind in "iu":
        if not 1 <= given <= MAX_BUCKETS:
            raise ValueError(f"bins must be from 1 to {MAX_BUCKETS:,}, got {bins}")
        return operator.index(given)
    if given.ndim != 1 or not 2 <= len(given) <= MAX_BUCKETS + 1:
        raise ValueError(
            f"bins must be an integer, a rule's name or 2 to {MAX_BUCKETS + 1:,} edges, "
            f"got {describe(bins)}"
        )
    values = given.astype(np.float64)
    if not np.all(values[:-1] <= values[1:]):
        raise ValueError(f"the edges in bins must increase, got {describe(values.tolist())}")
    return DEFAULT if is_default(values) else Edges(values)


@in_default_mode
def even_edges(low: float, high: float, buckets: int) -> Edges:
    """The edges of `np.histogram(values, buckets)`, also for ranges that numpy refuses."""
    if low > high:  # No finite values.
        low, high = 0.0, 1.0
    elif low == high:
        low, high = low - 0.5, high + 0.5
    with np.errstate(all="ignore"):
        if math.isinf(high - low):
            return Edges(np.linspace(low / 2, high / 2, buckets + 1) * 2)
        return Edges(np.minimum(np.linspace(low, high, buckets + 1), high), even=True)


def is_narrow(low: float, high: float) -> bool:
    """Whether this range is within 23 default buckets, too few to show a shape."""
    near, far = (low, high) if low > 0 else (-high, -low)
    return NARROW_RANGE[0] < near <= far <= min(NARROW_RATIO * near, NARROW_RANGE[1])


@in_default_mode
def fine_edges(low: float, high: float) -> Edges:
    """Equal buckets over a narrow range.

    Their width is a power of two and their edges are multiples of it. So the edges for any part
    of the values subdivide those for the whole, and the parts' counts add up exactly.
    """
    span = max(high - low, max(-low, high) * 2.0**-24)
    width = 2.0 ** math.frexp(span)[1] / (FINE_BUCKETS - 1)
    return Edges((math.floor(low / width) + np.arange(FINE_BUCKETS + 1.0)) * width, even=True)


def rule_edges(finite: Array, rule: str) -> Edges:
    """The edges that a numpy rule picks for these float64 values, up to `MAX_BUCKETS`."""
    if not finite.size:
        return even_edges(0.0, 1.0, 1)
    low, high = float(finite.min()), float(finite.max())
    with np.errstate(all="ignore"):
        if rule in ("fd", "auto"):  # One outlier can make these ask for billions of buckets.
            first, third = np.percentile(finite, [25, 75])
            if 0 < 2 * (third - first) / finite.size ** (1 / 3) < (high - low) / MAX_BUCKETS:
                cap = MAX_BUCKETS if rule == "fd" else math.ceil(2 * math.sqrt(finite.size))
                return even_edges(low, high, cap)
        try:
            buckets = len(np.histogram_bin_edges(finite, rule)) - 1
        except (ValueError, OverflowError, IndexError):  # float64 cannot divide this range.
            buckets = 1
    return even_edges(low, high, max(buckets, 1))


def is_default(values: Array) -> bool:
    """Whether these are the default edges, perhaps copied or unpickled."""
    return values is DEFAULT.values or np.array_equal(values, DEFAULT.values)
