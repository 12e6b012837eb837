"""The training runs of `benchmarks.findings`: planted faults, and healthy runs that look odd."""

from . import faults, healthy, pretrained
from .catalogue import RUNS

__all__ = ["RUNS", "faults", "healthy", "pretrained"]
