"""Choosing where values are counted. torch is loaded only for those that need its kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fastev.arrays import HostValues, host_values, is_tensor, stored_values
from fastev.histogram.edges import Bins, parse_bins
from fastev.histogram.value import Histogram
from fastev.kernels.host import host_histogram
from fastev.settings import forced_kernel

if TYPE_CHECKING:
    import torch

    from fastev.kernels.torch_kernel import DeviceValues


def stays_on_device(tensor: torch.Tensor, forced: str | None) -> bool:
    """Whether torch's kernel takes this tensor, given the kernel that is `forced`."""
    if (forced != "torch" and (forced or tensor.is_cpu)) or tensor.is_meta:
        return False
    from fastev.kernels import device

    return device.usable(tensor.device)


def located(values: object, bins: Bins, forced: str | None) -> HostValues | DeviceValues:
    """`values` as the kernel that will count them takes them. numpy's rules need the host."""
    if isinstance(bins, str):
        return host_values(values)
    if is_tensor(values):
        if not stays_on_device(values, forced):
            return host_values(values)
        from fastev.kernels.torch_kernel import DeviceValues

        return DeviceValues(*stored_values(values))
    if forced != "torch":
        return host_values(values)
    from fastev.kernels import device

    return device.from_host(host_values(values))


def histogram_of(values: object, bins: object) -> Histogram:
    parsed = parse_bins(bins)
    source = located(values, parsed, forced_kernel())
    if isinstance(source, HostValues):
        return host_histogram(source, parsed)
    from fastev.kernels import device, torch_kernel

    assert not isinstance(parsed, str)
    [later] = device.start([source], torch_kernel.Plan(parsed))
    # With a caller who waits for the answer, there is no skipping.
    return host_histogram(device.on_host(source), parsed) if isinstance(later, str) else later()
