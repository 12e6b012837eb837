"""Choosing where values are counted. torch is loaded only for those that need a device's kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from fastev.histogram.edges import Bins, parse_bins
from fastev.histogram.value import Histogram
from fastev.inputs.arrays import HostValues, host_values, is_plain, is_tensor, stored_values
from fastev.kernels import cpu
from fastev.kernels.host import host_histogram, sum_squares
from fastev.kernels.protocol import DeviceValues, Plan
from fastev.runtime.settings import forced_kernel, triton_interprets

if TYPE_CHECKING:
    import torch


def stays_on_device(tensor: torch.Tensor, forced: str | None) -> bool:
    """Whether a device's kernel takes this tensor, given the kernel that is `forced`."""
    if tensor.is_cpu:
        if not (forced and _takes_host_values(forced)):
            return False
    elif forced in ("numpy", "jit") or tensor.is_meta:
        return False
    return _checks()(tensor.device)


def located(values: object, bins: Bins, forced: str | None) -> HostValues | DeviceValues:
    """`values` as the kernel that will count them takes them. numpy's rules need the host."""
    if isinstance(bins, str):
        return host_values(values)
    if is_tensor(values):
        if not stays_on_device(values, forced):
            return host_values(values)
        return DeviceValues(values) if is_plain(values) else DeviceValues(*stored_values(values))
    if not (forced and _takes_host_values(forced)):
        return host_values(values)
    from fastev.kernels import device

    return device.from_host(host_values(values))


def expect(tensors: Iterable[torch.Tensor], times: int) -> None:
    """Start on what is slow to make ready, for tensors that will be counted about so many times."""
    from fastev.kernels import checks

    forced, on_host, devices = forced_kernel(), 0, set()
    for tensor in tensors:
        if stays_on_device(tensor, forced):
            devices.add(tensor.device)
        else:
            on_host += tensor.numel()
    for device in devices:
        checks.fuses(device, forced)
    cpu.expect(on_host * times)


def histogram_of(values: object, bins: object) -> Histogram:
    parsed = parse_bins(bins)
    source = located(values, parsed, forced_kernel())
    if isinstance(source, HostValues):
        cpu.expect(source.data.size)
        return host_histogram(source, parsed)
    from fastev.kernels import device

    assert not isinstance(parsed, str)
    [block] = device.count([source], Plan(parsed))
    if isinstance(block.rows, str):  # With a caller who waits for the answer, there is no skipping.
        return host_histogram(host_values(values), parsed)
    return device.histograms_later(block, [source], Plan(parsed))()[0]


def sum_of_squares(values: object) -> float:
    """On the host, without overflow."""
    return sum_squares(host_values(values))


def _takes_host_values(forced: str) -> bool:
    """This is for tests: it lets a machine without a GPU run the GPU's kernels."""
    return forced == "torch" or (forced == "triton" and triton_interprets())


@functools.cache
def _checks() -> Callable[[torch.device], bool]:
    """An import statement for each tensor would cost as much as all the rest."""
    from fastev.kernels.checks import usable

    return usable
