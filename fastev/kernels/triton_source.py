"""The fused kernel's device code. It imports Triton, and neither torch nor CUDA.

A launch takes a table with an entry for each tensor (`fastev.kernels.triton_layout`). A tensor is
cut into tiles, which are dealt in turn to its programs. Each program counts into 32-bit counters of
its own, in shared memory, and adds them to the tensor's float64 row when it is done.

Counts are whole numbers, so the order in which programs add them changes nothing. Sums would
depend on it, so each program stores its statistics apart, and `finish` adds them in a fixed order.
Equal tensors therefore give equal rows, which is how ranks recognise a replicated activation.

Triton has no atomic addition to shared memory, so the counters are three lines of PTX. The hardware
merges a warp's increments of one counter, so zeros and constants do not queue. Triton's interpreter
cannot run PTX, and uses `tl.histogram` for those three steps alone.

Loops are `while` loops because some versions of the interpreter refuse a `range` over a loaded
number. It also needs a constant to stand on the right of an operator.
"""

import triton
import triton.language as tl

from fastev.histogram.edges import DEFAULT, FINE_BUCKETS, NARROW_RANGE, NARROW_RATIO
from fastev.kernels import rows, triton_layout
from fastev.runtime.settings import triton_interprets

_INTERPRETED = tl.constexpr(triton_interprets())
_LINES, _LANES = map(tl.constexpr, triton_layout.TILE)
_FIELDS = tl.constexpr(triton_layout.FIELDS)
_MOST_PROGRAMS = tl.constexpr(triton_layout.MOST_PROGRAMS)
_SLOTS = tl.constexpr(triton_layout.SLOTS)
_PART = tl.constexpr(triton_layout.PART)
_NUM, _HEAD, _BUCKETS = map(tl.constexpr, (rows.NUM, rows.HEAD, len(DEFAULT)))
_FINE_BUCKETS, _RATIO = tl.constexpr(FINE_BUCKETS), tl.constexpr(NARROW_RATIO)
_NEAREST, _FARTHEST = map(tl.constexpr, NARROW_RANGE)
_FINE_SLOTS = tl.constexpr(256)
_INF = tl.constexpr(float("inf"))
_LOOK_UP = tl.constexpr("ld.global.nc.u32 $0, [$1];")
_DECLARE = tl.constexpr(
    f"{{ .shared .u32 counters[{triton_layout.SLOTS}]; mov.u32 $0, counters; }}"
)


@triton.jit
def _new_counters(size: tl.constexpr):
    if _INTERPRETED:
        counters = tl.zeros([size], tl.int32)
    else:
        counters = tl.inline_asm_elementwise(_DECLARE, "=r", [], tl.int32, False, 1)
        _shared("st.shared.u32 [$1], 0; mov.u32 $0, 0;", counters, tl.arange(0, size))
        tl.debug_barrier()
    return counters


@triton.jit
def _increment(counters, slots, size: tl.constexpr):
    """Slots come from memory, which may hold anything. The mask keeps each among the counters."""
    slots = slots & (size - 1)
    if _INTERPRETED:
        counters += tl.histogram(tl.reshape(slots, [_LINES * _LANES]), size)
    else:
        _shared("red.shared.add.u32 [$1], 1; mov.u32 $0, 0;", counters, slots)
    return counters


@triton.jit
def _counts(counters, size: tl.constexpr):
    if _INTERPRETED:
        counts = counters
    else:
        tl.debug_barrier()
        counts = _shared("ld.shared.u32 $0, [$1];", counters, tl.arange(0, size))
    return counts


@triton.jit
def _shared(instruction: tl.constexpr, counters, slots):
    address = counters + 4 * slots
    return tl.inline_asm_elementwise(instruction, "=r,r", [address], tl.int32, False, 1)


@triton.jit
def _slots(values, addend):
    """With `tl.load` here, some versions first shuffle the tile through shared memory."""
    bits = values.to(tl.uint32, bitcast=True)
    places = addend + (bits >> 19)
    if _INTERPRETED:
        found = tl.load(places)
    else:
        found = tl.inline_asm_elementwise(_LOOK_UP, "=r,l", [places], tl.int32, True, 1)
    return ((bits + found.to(tl.uint32, bitcast=True)) >> 19).to(tl.int32)


@triton.jit
def _share(table, tensors):
    """This program's tensor, where its values are, and the first tile's start and the stride.

    The address is moved back to a multiple of four values, so that they can be loaded together.
    The values are then those from `begin` up to `end`.
    """
    program = tl.program_id(0)
    tensor, after = tensors * 0, tensors
    while after - tensor > 1:
        middle = (tensor + after) // 2
        reached = tl.load(table + middle * _FIELDS) <= program
        tensor, after = tl.where(reached, middle, tensor), tl.where(reached, after, middle)
    entry = table + tensor * _FIELDS
    first, address, kind = tl.load(entry), tl.load(entry + 1), tl.load(entry + 3)
    shift = tl.where(kind == 0, 2, 1)
    begin = (address >> shift) & 3
    end = begin + tl.load(entry + 2)
    at = (program - first) * (_LINES * _LANES)
    stride = (tl.load(entry + _FIELDS) - first) * (_LINES * _LANES)
    return tensor, address - (begin << shift), kind, begin, end, at, stride


@triton.jit
def _tile(address, kind, begin, end, at):
    """A tile's values as float32, which holds all three types exactly, padded with NaN."""
    if kind == 0:
        values = _load(address.to(tl.pointer_type(tl.float32)), begin, end, at, 16)
    elif kind == 1:
        values = _load(address.to(tl.pointer_type(tl.int16)), begin, end, at, 8)
    else:
        values = _load(address.to(tl.pointer_type(tl.float16)), begin, end, at, 8)
    return values


@triton.jit
def _load(pointer, begin, end, at, alignment: tl.constexpr):
    places = tl.arange(0, _LINES)[:, None] * _LANES + tl.arange(0, _LANES)[None, :]
    start = tl.multiple_of(pointer + at, alignment)
    if (at >= begin) & (at + _LINES * _LANES <= end):
        values = _float32(tl.load(start + places, eviction_policy="evict_first"))
    else:
        stop = tl.minimum(end - at, _LINES * _LANES).to(tl.int32)
        inside = (places >= tl.maximum(begin - at, 0).to(tl.int32)) & (places < stop)
        filler = tl.full([1, 1], -1, tl.int32).to(tl.float32, bitcast=True)
        values = tl.where(inside, _float32(tl.load(start + places, inside)), filler)
    return values


@triton.jit
def _float32(stored):
    """bfloat16 is loaded as int16, since cards before Ampere lack the type."""
    if stored.dtype == tl.int16:
        values = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = stored.to(tl.float32)
    return values


@triton.jit
def count(table, tensors, addend, columns, parts, results, width):
    """Add each value to its bucket in `results`, and store the program's statistics in `parts`.

    `addend` is the table of `fastev.histogram.table`. `columns` has two numbers for each of its
    slots: the column of its bucket, and that of the zeros or infinities. 0 stands for none.
    """
    tensor, address, kind, begin, end, at, stride = _share(table, tensors)
    counters = _new_counters(_SLOTS)
    low, high = tl.full([_LANES], _INF, tl.float32), tl.full([_LANES], -_INF, tl.float32)
    total, squares = tl.zeros([_LANES], tl.float64), tl.zeros([_LANES], tl.float64)
    while at < end:
        values = _tile(address, kind, begin, end, at)
        counters = _increment(counters, _slots(values, addend), _SLOTS)
        finite = tl.abs(values) < _INF
        low = tl.minimum(low, tl.min(tl.where(finite, values, _INF), 0))
        high = tl.maximum(high, tl.max(tl.where(finite, values, -_INF), 0))
        wide = tl.where(finite, values, 0.0).to(tl.float64)
        total += tl.sum(wide, 0)
        squares += tl.sum(wide * wide, 0)
        at += stride
    counts, slots = _counts(counters, _SLOTS), tl.arange(0, _SLOTS)
    row, seen = results + tensor * width, counts > 0
    for turn in tl.static_range(2):
        column = tl.load(columns + turn * _SLOTS + slots, seen, 0)
        tl.atomic_add(row + column, counts.to(tl.float64), column > 0, sem="relaxed")
    part = parts + tl.program_id(0).to(tl.int64) * _PART
    tl.store(part, tl.min(low, 0).to(tl.float64))
    tl.store(part + 1, tl.max(high, 0).to(tl.float64))
    tl.store(part + 2, tl.sum(total, 0))
    tl.store(part + 3, tl.sum(squares, 0))


@triton.jit
def finish(table, parts, results, width):
    """Combine the parts of one tensor."""
    tensor = tl.program_id(0).to(tl.int64)
    programs = tl.load(table + tensor * _FIELDS) + tl.arange(0, _MOST_PROGRAMS)
    own = programs < tl.load(table + (tensor + 1) * _FIELDS)
    part, row = parts + programs * _PART, results + tensor * width
    tl.store(row, tl.min(tl.load(part, own, _INF), 0))
    tl.store(row + 1, tl.max(tl.load(part + 1, own, -_INF), 0))
    tl.store(row + 2, tl.sum(tl.load(part + 2, own, 0.0), 0))
    tl.store(row + 3, tl.sum(tl.load(part + 3, own, 0.0), 0))
    buckets = tl.arange(0, _SLOTS)
    tl.store(row + _NUM, tl.sum(tl.load(row + _HEAD + buckets, buckets < _BUCKETS, 0.0), 0))


@triton.jit
def zoom(table, tensors, results, width):
    """If the tensor's range is narrow, read it again and count it on `fine_edges`."""
    tensor, address, kind, begin, end, at, stride = _share(table, tensors)
    row = results + tensor * width
    low, high = tl.load(row), tl.load(row + 1)
    near, far = tl.where(low > 0, low, -high), tl.where(low > 0, high, -low)
    within = (near > tl.full([], _NEAREST, tl.float64)) & (
        far <= tl.full([], _FARTHEST, tl.float64)
    )
    if within & (near <= far) & (far <= near * _RATIO):
        # The power of two just above the span has its exponent plus one, and no mantissa.
        span = tl.maximum(high - low, far / (1 << 24)).to(tl.int64, bitcast=True)
        scale = 1 / (((span >> 52) + 1) << 52).to(tl.float64, bitcast=True) * (_FINE_BUCKETS - 1)
        first = tl.floor(low * scale)
        counters = _new_counters(_FINE_SLOTS)
        while at < end:
            values = _tile(address, kind, begin, end, at)
            buckets = tl.floor(values.to(tl.float64) * scale) - first
            # Padding is outside, and so may be what another stream has written since `count`.
            inside = (buckets >= 0) & (buckets < _FINE_BUCKETS)
            slots = tl.where(inside, buckets, _FINE_BUCKETS).to(tl.int32)
            counters = _increment(counters, slots, _FINE_SLOTS)
            at += stride
        counts, fine = _counts(counters, _FINE_SLOTS), tl.arange(0, _FINE_SLOTS)
        seen = (counts > 0) & (fine < _FINE_BUCKETS)
        tl.atomic_add(
            row + width - _FINE_BUCKETS + fine, counts.to(tl.float64), seen, sem="relaxed"
        )
