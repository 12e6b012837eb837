"""The histogram of values in host memory, for any `bins`."""

from __future__ import annotations

import numpy as np

from fastev.histogram.edges import Bins, Edges, even_edges, fine_edges, is_narrow, rule_edges
from fastev.histogram.value import Histogram
from fastev.inputs.arrays import HostValues
from fastev.kernels import cpu, numpy_kernel
from fastev.runtime.arithmetic import in_default_mode


@in_default_mode
def host_histogram(
    values: HostValues, bins: Bins, zoom: bool = False, kernel: cpu.HostKernel | None = None
) -> Histogram:
    """With `zoom`, it is on `fine_edges` if the values differ and their range is narrow."""
    edges = bins if isinstance(bins, Edges) else _edges_for(values, bins)
    stored = (kernel or cpu.kernel()).count(values, edges)
    return completed(stored, values, edges, zoom)


def completed(stored: Histogram, values: HostValues, edges: Edges, zoom: bool) -> Histogram:
    """`host_histogram`, given that of the stored values on these edges."""
    zeros = values.implicit_zeros
    whole = stored + numpy_kernel.zeros_histogram(zeros, edges) if zeros else stored
    if zoom and whole.min < whole.max and is_narrow(whole.min, whole.max):
        return host_histogram(values, fine_edges(whole.min, whole.max))
    return whole


@in_default_mode
def finite_range(values: HostValues) -> tuple[float, float]:
    """The least and greatest finite value."""
    low, high = numpy_kernel.finite_range(values)
    return (min(low, 0.0), max(high, 0.0)) if values.implicit_zeros else (low, high)


@in_default_mode
def sum_squares(values: HostValues) -> float:
    """Of all the values, so NaN or infinite if one of them is."""
    return cpu.kernel().sum_squares(values)


def _edges_for(values: HostValues, bins: int | str) -> Edges:
    data, table, zeros = values
    if isinstance(bins, int):
        return even_edges(*finite_range(values), bins)
    with np.errstate(all="ignore"):
        wide = (data if table is None else table[data]).astype(np.float64).ravel()
    return rule_edges(np.concatenate([wide[np.isfinite(wide)], np.zeros(zeros)]), bins)
