"""Edges, the bucket table and the `Histogram` value."""

from fastev.histogram.value import Histogram

__all__ = ["Histogram"]
