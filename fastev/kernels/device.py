"""Starting work on a device and collecting it later, and what happens when a device fails at it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import torch

from fastev.arrays import Array, HostValues, host_values
from fastev.diagnostics import warn
from fastev.histogram.edges import DEFAULT
from fastev.histogram.value import Histogram
from fastev.kernels import cuda, torch_kernel
from fastev.kernels.host import host_histogram, zoomed_histogram
from fastev.kernels.torch_kernel import DeviceValues, Plan
from fastev.torch_internals import without_autocast, without_modes

Later: TypeAlias = Callable[[], Histogram]
"""Waits for the device, and returns a histogram."""

OUT_OF_MEMORY = "its device has no memory to spare"
CAPTURING = "it was logged while a CUDA graph was being captured"

_verdicts: dict[torch.device, bool] = {}


def usable(device: torch.device) -> bool:
    """Whether the kernel agrees with numpy on this device. The first call for one waits for it."""
    if device not in _verdicts:
        if cuda.is_capturing(device):
            return True
        try:
            with without_modes():  # The check also makes constants that must be real.
                fault = _disagreement(device)
        except torch.OutOfMemoryError:
            return True
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
        _verdicts[device] = not fault
        if fault:
            warn(f"cannot count on {device} ({fault}); its tensors are copied to the host instead")
    return _verdicts[device]


def start(values: Sequence[DeviceValues], plan: Plan) -> list[Later | str]:
    """Start counting tensors that share a device. For one that is skipped, give the reason."""
    if cuda.is_capturing(values[0].data.device):
        return [CAPTURING] * len(values)
    return _start_or_recover(values, plan)


def start_reading(tensors: Sequence[torch.Tensor]) -> list[Callable[[], float] | str]:
    """Start fetching one-number tensors that share a device and a dtype."""
    if cuda.is_capturing(tensors[0].device):
        return [CAPTURING] * len(tensors)
    try:
        with without_autocast():
            download = cuda.Download(torch.cat([tensor.reshape(1) for tensor in tensors]).double())
    except torch.OutOfMemoryError:
        return [OUT_OF_MEMORY] * len(tensors)
    return [functools.partial(_number, download, at) for at in range(len(tensors))]


def on_host(values: DeviceValues) -> HostValues:
    return host_values(values.data)._replace(implicit_zeros=values.implicit_zeros)


def from_host(values: HostValues) -> DeviceValues:
    """The same numbers in a CPU tensor."""
    data = values.data if values.table is None else values.table[values.data]
    dtype = data.dtype.newbyteorder("=") if data.itemsize <= 8 else np.float64
    with np.errstate(all="ignore"):
        return DeviceValues(torch.from_numpy(np.array(data, dtype)), values.implicit_zeros)


def _start_or_recover(values: Sequence[DeviceValues], plan: Plan) -> list[Later | str]:
    try:
        return list(_start(values, plan))
    except torch.OutOfMemoryError:
        if len(values) == 1:
            return [OUT_OF_MEMORY]
    except RuntimeError as error:
        if len(values) == 1:
            histogram = _counted_on_host(values[0], plan)
            _warn_of_copies(values[0].data.device, values[0].data.dtype, str(error).split("\n")[0])
            return [lambda: histogram]
    # Out here the error's traceback is gone, and with it the scratch memory that it held.
    return [later for one in values for later in _start_or_recover([one], plan)]


@functools.lru_cache
def _warn_of_copies(device: torch.device, dtype: torch.dtype, cause: str) -> None:
    warn(f"cannot count {dtype} on {device} ({cause}); such tensors are copied to the host instead")


def _start(values: Sequence[DeviceValues], plan: Plan) -> list[Later]:
    rows, order = torch_kernel.count(values, plan)
    download = cuda.Download(rows)
    where = {index: at for at, index in enumerate(order)}
    return [
        functools.partial(_histogram, download, where[index], data.numel(), zeros, plan)
        for index, (data, zeros) in enumerate(values)
    ]


def _histogram(download: cuda.Download, at: int, size: int, zeros: int, plan: Plan) -> Histogram:
    return torch_kernel.decode(download.wait()[at], size, zeros, plan)


def _number(download: cuda.Download, at: int) -> float:
    return float(download.wait()[at])


def _counted_on_host(values: DeviceValues, plan: Plan) -> Histogram:
    return (zoomed_histogram if plan.zoom else host_histogram)(on_host(values), plan.bins)


def _disagreement(device: torch.device) -> str:
    """How the kernel differs from numpy's on the hardest values, if it does."""
    hard: list[Array] = [np.array([0.0, -0.0, np.nan, np.inf, -np.inf, 1e-45, -1e-45, 5e-324])]
    for dtype in (np.float32, np.float64):
        edges = DEFAULT.values[1:-1].astype(dtype)
        hard += [edges, edges, np.nextafter(edges, dtype(np.inf)), np.nextafter(edges, dtype(0))]
    wide = torch.from_numpy(np.concatenate(hard))
    narrow = torch.from_numpy(np.linspace(0.9, 1.2, 43))
    samples = [DeviceValues(x) for x in (wide, wide.float(), narrow, narrow.float(), narrow.half())]
    moved = [DeviceValues(sample.data.to(device)) for sample in samples]
    for plan in (Plan(DEFAULT, zoom=True), Plan(21)):
        for sample, later in zip(samples, _start(moved, plan), strict=True):
            if not _agree(later(), _counted_on_host(sample, plan)):
                return f"its histogram of {sample.data.dtype} differs from numpy's"
    return ""


def _agree(got: Histogram, wanted: Histogram) -> bool:
    exact = ("counts", "edges", "num", "min", "max", "zeros", "nans", "infs")
    return (
        all(np.array_equal(getattr(got, name), getattr(wanted, name)) for name in exact)
        and math.isclose(got.sum_squares, wanted.sum_squares, rel_tol=1e-6)
        and abs(got.sum - wanted.sum) <= 1e-6 * math.sqrt(wanted.num * wanted.sum_squares)
    )
