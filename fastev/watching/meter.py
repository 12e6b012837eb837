"""Small measurements: at once on the host, and on a device without waiting for it.

Scratch memory is bounded, and no tensor is changed in any way: `Tensor.numpy`, for one, would keep
its storage from ever being resized.
"""

from __future__ import annotations

import ctypes
import math
import operator
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from fastev.inputs import nested
from fastev.inputs.arrays import has_memory, in_memory_order, is_dtensor, is_packed, stored_values
from fastev.kernels.downloads import Download
from fastev.runtime.settings import forces_device_kernel
from fastev.torch_internals import changes_of, norms_of, without_autocast, without_autograd
from fastev.watching.later import Later

_OWN = (torch.Tensor, torch.nn.Parameter)
_WIDE = (torch.float32, torch.float64)
_KIND = operator.attrgetter("__class__", "dtype", "device", "layout")
_FLOAT32 = np.dtype(np.float32)
_MEMORY: Any = ctypes.c_float * (1 << 18)
_PIECE = 1 << 20  # One float32 sum of many more values would be wrong in its fifth digit.
_TINY = 1e-30  # Below this, float32 may have lost squares.
_SAMPLE = 256


class Meter:
    """A measurement is a number or an array if it is known at once, and otherwise a `Later`."""

    changes_of = staticmethod(changes_of)

    def __init__(self) -> None:
        self.in_doubt = False
        """Whether a norm since the last `send` is not known to be finite."""
        self._unsent: weakref.WeakSet[Later] = weakref.WeakSet()
        self._host = not forces_device_kernel()

    def first(self, value: Any) -> Any:
        """The first tensor of floats in a value, if it can be measured."""
        if not isinstance(value, torch.Tensor):
            value = next((t for _, t in nested.tensors(value) if t.is_floating_point()), None)
        return value if value is not None and self.can_measure(value) else None

    def tensors(self, value: Any) -> list[torch.Tensor]:
        return [one for _, one in nested.tensors(value) if self.can_measure(one)]

    def can_measure(self, tensor: torch.Tensor) -> bool:
        if not tensor.is_floating_point() or tensor.is_nested or not tensor.numel():
            return False
        return is_dtensor(tensor) if is_packed(tensor) else has_memory(tensor)

    def norm(self, tensor: torch.Tensor) -> Any:
        if self._host and (norm := _small_norm(tensor)):
            return norm
        tensor = _plain(tensor)
        if tensor.is_cpu and self._host:
            norm = math.sqrt(sum(map(_squares, _pieces(tensor))))
            self.in_doubt |= not norm < math.inf
            return norm
        # torch's operation would widen a copy of a tensor that has gaps.
        pieces = [tensor] if tensor.is_contiguous() else map(torch.clone, _pieces(tensor))
        norms = [norm for piece in pieces for norm in _device_norms([piece])]
        return self._later(norms, _total)

    def norms(self, tensors: Sequence[torch.Tensor]) -> Any:
        """A sequence. On a device it takes one operation for each dtype."""
        if not tensors or (self._host and tensors[0].is_cpu):
            return [_small_norm(tensor) or self.norm(tensor) for tensor in tensors]
        kinds = list(map(_KIND, tensors))
        if kinds.count(kinds[0]) < len(kinds):
            places: dict[object, list[int]] = {}
            for at, kind in enumerate(kinds):
                places.setdefault(kind, []).append(at)
            order = np.argsort([at for group in places.values() for at in group])
            parts = [self.norms([tensors[at] for at in group]) for group in places.values()]
            return Later.joining(parts, lambda found: np.concatenate(found)[order].tolist())
        kind, dtype, _, layout = kinds[0]
        if kind not in _OWN or layout is not torch.strided or not _is_real(dtype):
            return self.norms(list(map(_plain, tensors)))
        if not all(map(torch.Tensor.data_ptr, tensors)):  # Some are empty, or have been freed.
            return [self.norm(tensor) for tensor in tensors]
        return self._later(_device_norms(list(tensors)), np.ndarray.tolist)

    def number(self, value: Any, factor: Any = None) -> Any:
        """One number, times any other."""
        if not isinstance(value, torch.Tensor):
            return float(value)
        value = _plain(value)
        if value.is_cpu and self._host:
            return value.item() * (1 if factor is None else factor.item())
        now = value.clone() if factor is None else value * _plain(factor)
        return self._later([now.reshape(())], np.ndarray.item)

    def copy(self, values: torch.Tensor) -> Any:
        """A new tensor of a few values in a row, as an array."""
        if values.is_cpu and self._host:
            return values.double().numpy()
        return self._later([values], np.copy)

    def sample(self, tensors: dict[str, Any], layouts: Any) -> tuple[dict[str, int], Any]:
        """A few values of each, with how many. `layouts` has the parameter that each is like."""
        with without_autograd():
            rows = {name: _spaced(one, layouts[name]) for name, one in tensors.items()}
            by_device: dict[object, dict[str, torch.Tensor]] = {}
            for name, row in rows.items():
                if row is not None:
                    by_device.setdefault(row.device, {})[name] = row
            with without_autocast():
                parts = [self.copy(torch.cat([*own.values()])) for own in by_device.values()]
        sizes = {name: len(row) for own in by_device.values() for name, row in own.items()}
        return sizes, Later.joining(parts, lambda found: np.concatenate([[], *found]))

    def product(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        with without_autocast():
            return left.detach().float() @ right.detach().float()

    def send(self) -> list[Download]:
        """Start fetching all that has been measured on devices and is still wanted."""
        self.in_doubt = False
        if not self._unsent:
            return []
        unsent, self._unsent = list(self._unsent), weakref.WeakSet()
        groups: dict[tuple[object, ...], list[Later]] = {}
        for later in unsent:
            first = later.tensors[0]
            groups.setdefault((first.device, first.dim(), first.dtype), []).append(later)
        downloads = []
        for (_, rank, _), group in groups.items():
            tensors = [tensor for later in group for tensor in later.tensors]
            with without_autocast():
                joined = torch.cat(tensors) if rank else torch.stack(tensors)
            downloads.append(Download(joined.to(_widest(joined))))
            start = 0
            for later in group:
                start = later.expect(
                    downloads[-1], start, len(later.tensors[0] if rank else later.tensors)
                )
        return downloads

    def _later(self, tensors: list[torch.Tensor], finish: Any) -> Later:
        self.in_doubt = True
        self._unsent.add(later := Later(tensors, finish))
        return later


def _total(norms: Any) -> float:
    return math.sqrt(sum([norm * norm for norm in norms.tolist()]))


def _is_real(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def _widest(tensor: torch.Tensor) -> torch.dtype:
    return torch.float64 if tensor.is_cuda or tensor.is_cpu else torch.float32


def _device_norms(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Squares are added in float64. Where that is lacking, the largest value stands in for a norm
    that overflows, so that it is still finite."""
    with without_autograd():
        norms = norms_of(
            tensors, 2, wide := torch.promote_types(_widest(tensors[0]), tensors[0].dtype)
        )
        if wide is torch.float64:
            return norms
        joined, largest = torch.stack(norms), torch.stack(norms_of(tensors, math.inf, wide))
        return list(largest.where(joined.isinf(), joined).unbind())


def _small_norm(tensor: torch.Tensor) -> float:
    """The usual case on the host, with the fewest calls. It is 0 if the long way must be taken."""
    if type(tensor) in _OWN and tensor.dtype is torch.float32 and tensor.is_cpu:
        try:
            size, address = tensor.numel(), tensor.data_ptr()
        except RuntimeError:  # It is sparse, or the like.
            return 0.0
        if size <= 1 << 18 and address > 4 * tensor.storage_offset() and tensor.is_contiguous():
            values = np.frombuffer(_MEMORY.from_address(address), _FLOAT32, size)
            if _TINY < (squares := float(np.vdot(values, values))) < math.inf:
                return math.sqrt(squares)
    return 0.0


def _squares(piece: torch.Tensor) -> float:
    flat = (piece if piece.dtype in _WIDE else piece.float()).reshape(-1)
    squares: float = flat.dot(flat).item()
    if squares == math.inf or (squares <= _TINY and flat.any()):
        flat = flat.double()
        return flat.dot(flat).item()
    return squares


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views that are small enough to be copied."""
    if tensor.numel() <= _PIECE:
        yield tensor
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(_PIECE)
    else:
        for rows in tensor.split(max(_PIECE * len(tensor) // tensor.numel(), 1)):
            yield from _pieces(rows[0] if len(rows) == 1 else rows)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """Ordinary floats with the same norm, with their axes in the order of memory."""
    if (
        type(tensor) in _OWN
        and _is_real(tensor.dtype)
        and not tensor.is_nested
        and has_memory(tensor)
    ):
        return in_memory_order(tensor.detach())
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.detach().resolve_conj())
    stored = in_memory_order(stored_values(tensor)[0])
    return stored if _is_real(stored.dtype) else stored.float()


def _spaced(tensor: Any, layout: torch.Tensor) -> torch.Tensor | None:
    """Values at the same places each time, with a stride that meets every row and column."""
    if type(tensor) not in _OWN:
        if not is_dtensor(tensor):
            return None
        tensor = tensor.to_local()
    if not (_is_real(tensor.dtype) and (size := tensor.numel()) and has_memory(tensor)):
        return None
    if not layout.is_contiguous():
        tensor = tensor.permute(sorted(range(layout.dim()), key=layout.stride, reverse=True))
    stride = math.ceil(size / _SAMPLE)
    while math.gcd(stride, size) > 1:
        stride += 1
    if tensor.is_contiguous():
        return torch.as_strided(tensor, [math.ceil(size / stride)], [stride])
    return torch.take(tensor, torch.arange(0, size, stride, device=tensor.device))
