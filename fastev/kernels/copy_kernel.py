"""The kernel of last resort: it waits for a copy of each tensor, and counts that on the host."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from fastev.histogram.edges import even_edges, fine_edges, is_narrow
from fastev.inputs.arrays import Array, HostValues, host_values
from fastev.kernels import cpu, host, rows
from fastev.kernels.protocol import DeviceValues, Plan


def takes(values: DeviceValues, plan: Plan) -> bool:
    return True


def count(values: Sequence[DeviceValues], plan: Plan) -> tuple[torch.Tensor, list[int]]:
    copies = (host_values(data)._replace(implicit_zeros=zeros) for data, zeros in values)
    counted = [host_row(copy, plan) for copy in copies]
    return torch.from_numpy(np.stack(counted)), list(range(len(values)))


def host_row(values: HostValues, plan: Plan) -> Array:
    """Equal values give equal rows, which is how ranks recognise a replicated activation."""
    stored, edges = values._replace(implicit_zeros=0), plan.bins
    if isinstance(edges, int):
        edges = even_edges(*host.finite_range(values), edges)
    whole, fine = host.host_histogram(stored, edges, kernel=cpu.agreed_kernel()), None
    if plan.zoom and is_narrow(whole.min, whole.max):
        fine = host.host_histogram(stored, fine_edges(whole.min, whole.max))
    row = rows.encode(whole, fine, plan)
    if values.implicit_zeros:
        row[:2] = min(whole.min, 0.0), max(whole.max, 0.0)
    return row
