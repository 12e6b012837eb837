"""Choosing a kernel."""

from __future__ import annotations

from fastev.arrays import host_values
from fastev.histogram.edges import parse_bins
from fastev.histogram.host import host_histogram
from fastev.histogram.value import Histogram
from fastev.settings import forced_kernel


def histogram_of(values: object, bins: object) -> Histogram:
    forced_kernel()
    return host_histogram(host_values(values), parse_bins(bins))
