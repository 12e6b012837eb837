"""Exact histograms: edges, the `Histogram` value and its kernels. No protobuf and no I/O."""

from fastev.histogram.value import Histogram

__all__ = ["Histogram"]
