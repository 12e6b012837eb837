"""A pickled `SummaryWriter` of format 1 names this module."""

from fastev.pipeline.destination import Destination

__all__ = ["Destination"]
