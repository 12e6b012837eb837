"""Exact histograms in torch operations, none of which makes the host wait for the device.

Tensors become the rows of a matrix, padded with NaN, so that many share each kernel launch; a large
tensor is one row at a time. The result for a tensor is one row of float64:

    min, max, sum, sum of squares | counts by slot | counts on edges that follow from the range

Slot `i` holds `tops[i - 1] < x <= tops[i]`. The tops are the floats just below the thresholds, with
more that give zero and each infinity a slot of its own. Rounded down to float32, they give the
float64 answer in float32. NaN lands past the last slot and is dropped: the host knows how many
values there were, and so how many are missing.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from fastev.arrays import Array
from fastev.histogram.edges import DEFAULT, FINE_BUCKETS, Edges, even_edges, fine_edges, is_narrow
from fastev.histogram.value import Histogram
from fastev.kernels import cuda
from fastev.kernels.host import zeros_histogram
from fastev.kernels.numpy_kernel import fold_patterns
from fastev.torch_internals import without_autocast

CHUNK = 1 << 22
STATISTICS = 4

_LANES = 64
_SMALL_WIDTHS = (1 << 10, 1 << 14, 1 << 16)
_JOINABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class DeviceValues(NamedTuple):
    """Real numbers in a strided tensor, in no particular order."""

    data: torch.Tensor
    implicit_zeros: int = 0


class Plan(NamedTuple):
    """What to count on: edges, or a number of equal buckets. `zoom` is as in `zoomed_histogram`."""

    bins: Edges | int
    zoom: bool = False

    @property
    def edges(self) -> Edges:
        """Those of the first pass, which also finds the range."""
        return DEFAULT if isinstance(self.bins, int) else self.bins

    @property
    def ranged(self) -> int:
        """How many buckets the second pass has, if there is one."""
        return self.bins if isinstance(self.bins, int) else FINE_BUCKETS * self.zoom

    @property
    def slots(self) -> int:
        return len(self.edges) + 6

    @property
    def width(self) -> int:
        return STATISTICS + self.slots + self.ranged


def count(values: Sequence[DeviceValues], plan: Plan) -> tuple[torch.Tensor, list[int]]:
    """The rows of tensors that share a device, and the index into `values` of each row."""
    groups: dict[tuple[torch.dtype, int, bool], list[int]] = {}
    for index, (data, zeros) in enumerate(values):
        groups.setdefault((data.dtype, _width(data.numel()), zeros > 0), []).append(index)
    blocks, order = [], []
    for (_, width, has_zeros), members in groups.items():
        most = max(CHUNK // max(width, plan.width), 1)
        for at in range(0, len(members), most):
            part = members[at : at + most]
            with without_autocast():
                blocks.append(_rows([values[index].data for index in part], plan, has_zeros))
            order += part
    return (torch.cat(blocks) if len(blocks) > 1 else blocks[0]), order


def decode(row: Array, size: int, implicit_zeros: int, plan: Plan) -> Histogram:
    """The histogram in the row of a tensor that stores `size` values."""
    low, high, total, squares = row[:STATISTICS].tolist()
    tally, ranged = np.split(row[STATISTICS:].astype(np.int64), [plan.slots])
    with np.errstate(all="ignore"):
        slots = fold_patterns(tally, tops(plan.edges), plan.edges)
    histogram = dataclasses.replace(
        slots, min=low, max=high, sum=total, sum_squares=squares, nans=size - int(tally.sum())
    )
    edges = plan.edges
    if isinstance(plan.bins, int):
        edges = even_edges(low, high, plan.bins)
    elif plan.zoom and low < high and is_narrow(low, high):
        edges = fine_edges(low, high)
    if edges is not plan.edges:
        histogram = dataclasses.replace(histogram, counts=ranged, edges=edges.values)
    return histogram + zeros_histogram(implicit_zeros, edges) if implicit_zeros else histogram


def encode(histogram: Histogram, fine: Array | None) -> Array:
    """The row of a histogram on the default edges, with any counts on `fine_edges`."""
    limits = tops(DEFAULT)
    tally = np.zeros(len(limits))
    bucket_tops = np.nextafter(DEFAULT.thresholds(limits.dtype)[1:], -np.inf)
    tally[limits.searchsorted(bucket_tops)] = histogram.counts
    zero, infinity = limits.searchsorted([0.0, np.inf])
    tally[zero], tally[infinity] = histogram.zeros, histogram.infs
    tally[limits.searchsorted(0.0, "right")] -= histogram.zeros
    statistics = [histogram.min, histogram.max, histogram.sum, histogram.sum_squares]
    return np.concatenate([statistics, tally, [] if fine is None else fine])


def fine_grid(low: torch.Tensor, high: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The buckets' width in `fine_edges`, and the first edge in such widths."""
    span = torch.maximum(high - low, torch.maximum(-low, high) * 2.0**-24)
    width = span / torch.frexp(span).mantissa / (FINE_BUCKETS - 1)
    return width, (low / width).floor()


@functools.lru_cache(maxsize=2)
def tops(edges: Edges) -> Array:
    with np.errstate(all="ignore"):
        starts = np.append(edges.thresholds(np.dtype(np.float64)), [-np.inf, 0.0, np.inf])
        return np.sort(np.append(np.nextafter(starts, -np.inf), [0.0, np.inf]))


def _tops_on(device: torch.device, edges: Edges, wide: bool) -> torch.Tensor:
    if edges is DEFAULT:
        return _default_tops(device)[wide]
    return cuda.upload(tops(edges) if wide else _rounded_down(tops(edges)), device)


@functools.cache
def _default_tops(device: torch.device) -> list[torch.Tensor]:
    """Copied with a wait, on first use of the device, so that every stream may read them."""
    both = _rounded_down(tops(DEFAULT)), tops(DEFAULT)
    return [torch.tensor(array, device=device) for array in both]


def _rounded_down(exact: Array) -> Array:
    with np.errstate(all="ignore"):
        near = exact.astype(np.float32)
        return np.where(near > exact, np.nextafter(near, np.float32(-np.inf)), near)


def _rows(tensors: list[torch.Tensor], plan: Plan, has_zeros: bool) -> torch.Tensor:
    first = tensors[0]
    wide = first.element_size() > (4 if first.is_floating_point() else 2)
    dtype = torch.float64 if wide else torch.float32
    limits = _tops_on(first.device, plan.edges, wide)
    parts, tally = [], None
    for matrix in _matrices(tensors, dtype):
        parts.append(_statistics(matrix))
        tally = _tally(torch.bucketize(matrix, limits), plan.slots + 1, tally)
    assert tally is not None
    low, high, total, norm = parts[0] if len(parts) == 1 else _combined(parts)
    if has_zeros:
        low, high = low.clamp(max=0), high.clamp(min=0)
    columns = [low, high, total, norm.square(), tally.sum(2).narrow(1, 0, plan.slots)]
    if plan.ranged:
        starts = fine_starts(low, high) if plan.zoom else _even_starts(low, high, plan.ranged)
        tally = None
        again = [matrix] if len(parts) == 1 else _matrices(tensors, dtype)
        for matrix in again:
            finite = matrix.double().nan_to_num(-math.inf, -math.inf, -math.inf)
            tally = _tally(torch.searchsorted(starts, finite, right=True), plan.ranged + 1, tally)
        assert tally is not None
        columns.append(tally.sum(2).narrow(1, 1, plan.ranged))
    return torch.cat([column.double() for column in columns], 1)


def _statistics(matrix: torch.Tensor) -> list[torch.Tensor]:
    """Columns of each row's least and greatest finite value, their sum and their norm."""
    low = matrix.nan_to_num(math.inf, math.inf, math.inf).amin(1, keepdim=True)
    high = matrix.nan_to_num(-math.inf, -math.inf, -math.inf).amax(1, keepdim=True)
    finite = matrix.nan_to_num(0.0, 0.0, 0.0).double()
    norm = torch.linalg.vector_norm(finite, dim=1, keepdim=True)
    return [low, high, finite.sum(1, keepdim=True), norm]


def _combined(parts: list[list[torch.Tensor]]) -> list[torch.Tensor]:
    lows, highs, totals, norms = map(torch.stack, zip(*parts, strict=True))
    return [lows.amin(0), highs.amax(0), totals.sum(0), torch.linalg.vector_norm(norms, dim=0)]


def _tally(slots: torch.Tensor, size: int, tally: torch.Tensor | None) -> torch.Tensor:
    """Add to counts by row, slot and lane.

    Neighbours count in different lanes, so that a run of zeros does not queue at one counter.
    """
    rows, width = slots.shape
    if tally is None:
        lanes = min(1 << max((width // size).bit_length() - 1, 0), _LANES)
        tally = slots.new_zeros((rows, size, lanes))
    slots = slots.view(rows, -1, tally.shape[2])
    return tally.scatter_add_(1, slots, slots.new_ones(()).expand(slots.shape))


def _even_starts(low: torch.Tensor, high: torch.Tensor, buckets: int) -> torch.Tensor:
    """The left edges in `even_edges`, by the same roundings as in `np.linspace`."""
    low, high = (bound.double().nan_to_num(0.0, 0.0, 0.0) for bound in (low, high))
    margin = (low == high) * 0.5
    low, high = low - margin, high + margin
    shrink = (high - low).isinf() + 1.0
    low, high = low / shrink, high / shrink
    span = high - low
    divisor = span.new_full((1,), buckets)  # CUDA would multiply by a number's reciprocal.
    ramp, stride = _ramp(low, buckets), span / divisor
    offsets = torch.where(stride == 0, ramp / divisor * span, ramp * stride)
    return torch.minimum(offsets + low, high) * shrink


def fine_starts(low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
    """The left edges in `fine_edges`."""
    width, first = fine_grid(low.double(), high.double())
    return (first + _ramp(first, FINE_BUCKETS)) * width


def _ramp(like: torch.Tensor, length: int) -> torch.Tensor:
    return torch.arange(length, dtype=like.dtype, device=like.device)


def _width(size: int) -> int:
    return next((width for width in _SMALL_WIDTHS if size <= width), -(-size // _LANES) * _LANES)


def _matrices(tensors: list[torch.Tensor], dtype: torch.dtype) -> Iterator[torch.Tensor]:
    """One matrix with a row for each tensor or, for one large tensor, its rows one by one."""
    for pieces in zip(*map(_pieces, tensors), strict=True):
        flats = [piece.reshape(-1) for piece in pieces]
        if flats[0].dtype not in _JOINABLE:
            flats = [flat.to(dtype) for flat in flats]
        sizes = [flat.numel() for flat in flats]
        width = _width(sizes[0])
        if min(sizes) < width:
            padding = flats[0].new_full((width - min(sizes),), math.nan)
            flats = [x for flat in flats for x in (flat, padding.narrow(0, 0, width - len(flat)))]
        joined = torch.cat(flats) if len(flats) > 1 else flats[0].contiguous()
        yield joined.to(dtype).view(len(pieces), width)


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views of at most `CHUNK` values, as near to the order of memory as can be."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    if tensor.numel() <= CHUNK:
        yield tensor
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(CHUNK)
    elif (inner := tensor.numel() // len(tensor)) <= CHUNK:
        yield from tensor.split(CHUNK // inner)
    else:
        for part in tensor.unbind():
            yield from _pieces(part)
