"""What a kernel is asked, and what it answers. Nothing here needs torch at run time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from fastev.histogram.edges import FINE_BUCKETS, Edges

if TYPE_CHECKING:
    import torch


class DeviceValues(NamedTuple):
    """Real numbers in a strided tensor, in no particular order. It may require gradients."""

    data: torch.Tensor
    implicit_zeros: int = 0


class Plan(NamedTuple):
    """What to count on: edges, or a number of equal buckets over the range.

    With `zoom`, values whose range is narrow are also counted on `fine_edges`.
    """

    bins: Edges | int
    zoom: bool = False

    @property
    def fixed(self) -> int:
        """How many buckets have edges that are known beforehand."""
        return len(self.bins) if isinstance(self.bins, Edges) else 0

    @property
    def ranged(self) -> int:
        """How many buckets have edges that follow from the range."""
        return self.bins if isinstance(self.bins, int) else FINE_BUCKETS * self.zoom


class Kernel(Protocol):
    """A way of reducing tensors to rows (`fastev.kernels.rows`). Each is a module."""

    def takes(self, values: DeviceValues, plan: Plan) -> bool:
        """Whether it covers this dtype, layout and plan."""

    def count(self, values: Sequence[DeviceValues], plan: Plan) -> tuple[torch.Tensor, list[int]]:
        """The rows of tensors that share a device, and the index into `values` of each row."""
