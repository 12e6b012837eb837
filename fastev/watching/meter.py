"""Small measurements: at once on the host, and on a device without waiting for it."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from fastev.inputs.arrays import Array, in_memory_order, is_plain, stored_values
from fastev.kernels import cuda, device, dispatch
from fastev.kernels.downloads import Download
from fastev.kernels.protocol import SQUARES, DeviceValues
from fastev.runtime.settings import forced_kernel, forces_device_kernel

_dot = np.vdot  # Unlike `dot`, it takes any shape and does not warn of an overflow.
_IS_CPU = operator.attrgetter("is_cpu")
_OWN = (torch.Tensor, torch.nn.Parameter)
_WIDE = (torch.float32, torch.float64)
_SMALL = 1 << 16  # Up to this size the cost is that of the calls, and numpy's are quicker.
_ROWS, _ROW = 256, 4096
_TINY = 1e-30  # Below this, float32 may have lost squares.


@dataclasses.dataclass
class Parcel:
    """Tensors of one device, dtype and rank, which travel together."""

    tensors: list[torch.Tensor] = dataclasses.field(default_factory=list)
    size: int = 0
    download: Download | None = None
    values: Any = None


class Later(NamedTuple):
    parcel: Parcel
    place: int | slice


Number: TypeAlias = float | Later
Numbers: TypeAlias = "Array | Later"


class Unmeasured(Exception):
    """The device can take no work of ours now, as while it captures a graph."""


def known(measured: Any) -> Any:
    """A measurement's value, once its parcel has been opened."""
    if type(measured) is not Later:
        return measured
    value = measured.parcel.values[measured.place]
    return value if isinstance(measured.place, slice) else float(value)


class Meter:
    def __init__(self) -> None:
        self.in_doubt = False
        """Whether a norm since the last `send` is not known to be finite."""
        self._parcels: dict[object, Parcel] = {}
        self._host = not forces_device_kernel()

    def at_once(self, tensor: torch.Tensor) -> float:
        """The norm in the usual case, with the fewest calls. It is 0 if `norm` must be asked."""
        if type(tensor) in _OWN and tensor.dtype in _WIDE and tensor.is_cpu and self._host:
            try:
                if tensor.data_ptr() <= 8 * tensor.storage_offset():  # As in `has_memory`.
                    return 0.0
                data = tensor.numpy(force=True)
            except (TypeError, RuntimeError):  # It is sparse, nested or the like.
                return 0.0
            if data.size <= _SMALL and _TINY < (squares := float(_dot(data, data))) < math.inf:
                return math.sqrt(squares)
        return 0.0

    def norm(self, tensor: torch.Tensor) -> Number:
        return self.at_once(tensor) or self._norm(tensor)

    def _norm(self, tensor: torch.Tensor) -> Number:
        if not is_plain(tensor):
            tensor = _plain(tensor)
        elif tensor.requires_grad:
            tensor = tensor.detach()
        if not (tensor.is_cpu and self._host):
            if cuda.is_capturing(tensor.device):
                raise Unmeasured
            wide = torch.promote_types(tensor.dtype, torch.float32)
            return Later(*self._pack(torch.linalg.vector_norm(tensor, dtype=wide)))
        if tensor.dtype not in _WIDE:
            tensor = tensor.float()
        flat = tensor if tensor.dim() == 1 else in_memory_order(tensor).reshape(-1)
        squares = _squares(flat)
        if not _TINY < squares < math.inf:
            if squares == math.inf or (squares <= _TINY and flat.any()):
                squares = dispatch.sum_of_squares(flat)
            self.in_doubt |= not squares < math.inf
        return math.sqrt(squares)

    def norms(self, tensors: Sequence[torch.Tensor]) -> list[Number]:
        """On a device with a kernel of ours, in a few launches for all."""
        if self._host and all(map(_IS_CPU, tensors)):
            return [self.at_once(tensor) or self._norm(tensor) for tensor in tensors]
        plain, forced = [t.detach() if is_plain(t) else _plain(t) for t in tensors], forced_kernel()
        away = [at for at, tensor in enumerate(plain) if dispatch.stays_on_device(tensor, forced)]
        found: dict[int, Number] = {}
        for indices, rows in device.count([DeviceValues(plain[at]) for at in away], SQUARES):
            if isinstance(rows, str):
                raise Unmeasured
            parcel, start = self._pack(rows[:, 0].sqrt())
            found.update(
                (away[index], Later(parcel, at)) for at, index in enumerate(indices, start)
            )
        return [found[at] if at in found else self.norm(one) for at, one in enumerate(plain)]

    def copy(self, values: torch.Tensor) -> Numbers:
        """A few values in a row, as they are now."""
        if values.is_cpu and self._host:
            return (values if values.dtype in _WIDE else values.float()).numpy().astype(np.float64)
        if cuda.is_capturing(values.device):
            raise Unmeasured
        parcel, start = self._pack(
            values.to(torch.promote_types(values.dtype, torch.float32), copy=True)
        )
        return Later(parcel, slice(start, parcel.size))

    def send(self) -> list[Parcel]:
        """Start fetching all that has been measured on devices."""
        self.in_doubt = False
        if not self._parcels:
            return []
        parcels, self._parcels = list(self._parcels.values()), {}
        for parcel in parcels:
            tensors, parcel.tensors = parcel.tensors, []
            if cuda.is_capturing(tensors[0].device):
                raise Unmeasured
            joined = torch.cat(tensors) if tensors[0].dim() else torch.stack(tensors)
            parcel.download = Download(joined.double() if joined.is_cuda else joined)
        return parcels

    def _pack(self, tensor: torch.Tensor) -> tuple[Parcel, int]:
        self.in_doubt = True
        key = tensor.device, tensor.dtype, tensor.dim()
        parcel = self._parcels.get(key) or self._parcels.setdefault(key, Parcel())
        start, size = parcel.size, tensor.numel()
        parcel.size += size  # No call comes between these two, so Ctrl-C cannot.
        parcel.tensors += [tensor]
        return parcel, start


def opened(parcels: Sequence[Parcel], wait: bool) -> bool:
    """Whether their measurements are now `known`."""
    for parcel in parcels:
        if download := parcel.download:
            if not (wait or download.has_landed()):
                return False
            parcel.values, parcel.download = download.wait().astype(np.float64), None
    return True


def _squares(flat: torch.Tensor) -> float:
    """In rows, since one float32 sum of many millions is wrong in its third digit."""
    if (size := flat.numel()) <= _ROWS * _ROW:
        return flat.dot(flat).item()
    rows = torch.linalg.vector_norm(flat[: size - size % _ROW].unflatten(0, (-1, _ROW)), dim=1)
    return _squares(rows) + _squares(flat[size - size % _ROW :])


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.detach().resolve_conj())
    stored = stored_values(tensor)[0]
    return stored if stored.is_floating_point() and stored.itemsize > 1 else stored.float()
