"""The compiled kernel's functions, as LLVM's instructions. `jit_kernel` alone calls them.

They count with the `slot_table`, like the numpy kernel, and measure each vector of values as they
count it, so a value comes from memory once. Neighbouring values go to different lanes of counters:
otherwise a run of equal values, such as a ReLU's zeros, would wait on one counter.

The code calls nothing and has no constants in memory, so it runs without the GIL or a linker.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from fastev.histogram.table import LANE_STRIDE, LANES, SLOTS

Value: TypeAlias = Any  # What an instruction gives.

_I32, _I64, _DOUBLE = ir.IntType(32), ir.IntType(64), ir.DoubleType()
_REALS = {"float32": ir.FloatType(), "float64": _DOUBLE}
_VECTOR = 16
_GROUP = 4
"""So many are read before any is counted, or the processor waits in case a count changes one."""

_LANED_FROM = 1024  # Fewer values do not repay adding the lanes up.
_AHEAD = 512  # How many values ahead to ask memory for.


def functions() -> dict[str, str]:
    """Each as a module of its own, in LLVM's assembly language."""
    written = [*map(_Scan, _REALS), *map(_squares, _REALS), _patterns(8), _patterns(16)]
    return {code.function.name: str(code.module) for code in written}


class _Function(ir.IRBuilder):  # type: ignore[misc]
    """Writes one function. Each argument is a 64-bit integer, or the address of such elements."""

    def __init__(self, name: str, *elements: ir.Type | None) -> None:
        types = [element.as_pointer() if element else _I64 for element in elements]
        function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), types), name)
        function.attributes.add("nounwind")
        super().__init__(function.append_basic_block())

    def place(self, array: Value, *offsets: Value | int) -> Value:
        for offset in offsets:
            index = _I64(offset) if isinstance(offset, int) else self.zext(offset, _I64)
            array = self.gep(array, [index])
        return array

    def read(self, array: Value, *offsets: Value | int) -> Value:
        return self.load(self.place(array, *offsets))

    def read_vector(self, array: Value, at: Value) -> Value:
        vector = ir.VectorType(array.type.pointee, _VECTOR)
        return self.load(self.bitcast(self.place(array, at), vector.as_pointer()), align=1)

    def increment(self, place: Value) -> None:
        self.store(self.add(self.load(place), place.type.pointee(1)), place)

    def rounded_down(self, size: Value) -> Value:
        """To whole vectors."""
        return self.and_(size, _I64(-_VECTOR))

    def widened(self, x: Value) -> Value:
        wide = ir.VectorType(_DOUBLE, _VECTOR) if isinstance(x.type, ir.VectorType) else _DOUBLE
        return self.fpext(x, wide)

    def plus_square(self, total: Value, x: Value) -> Value:
        return self.fadd(total, self.fmul(x, x, flags=["contract"]), flags=["contract"])

    def repeated(self, x: Value) -> Value:
        vector = self.insert_element(ir.VectorType(x.type, _VECTOR)(None), x, _I32(0))
        return self.shuffle_vector(vector, vector, ir.VectorType(_I32, _VECTOR)(None))

    def elements(self, vector: Value) -> list[Value]:
        return [self.extract_element(vector, _I32(i)) for i in range(_VECTOR)]

    @contextlib.contextmanager
    def loop(
        self,
        start: Value,
        stop: Value,
        step: int | Callable[[], Value] = 1,
        carried: list[Value] | None = None,
    ) -> Iterator[Value]:
        """`for _ in range(start, stop, step)`, or with each next index from the function `step`.

        The block may change the values in `carried`.
        """
        carried = [] if carried is None else carried
        before, initial = self.block, [start, *carried]
        head, body, after = (self.append_basic_block() for _ in range(3))
        self.branch(head)
        self.position_at_end(head)
        index, *current = merged = [self.phi(value.type) for value in initial]
        self.cbranch(self.icmp_signed("<", index, stop), body, after)
        self.position_at_end(body)
        carried[:] = current
        yield index
        following = [step() if callable(step) else self.add(index, _I64(step)), *carried]
        for value, first, then in zip(merged, initial, following, strict=True):
            value.add_incoming(first, before)
            value.add_incoming(then, self.block)
        self.branch(head)
        self.position_at_end(after)
        carried[:] = current


class _Scan(_Function):
    """`scan(values, bounds, spans, next, addend, shift, statistics, lanes, tallies, stride)`

    Adds each span between `bounds` to its row of `statistics`, and to a row of `tallies`, which are
    `stride` apart. It takes spans by counting up `next[0]`, so threads that share it share the
    work. `lanes` is scratch of zeros. A span has fewer than 2**32 values.

    `shift` is an argument since x86 shifts by a register without overwriting the operand.
    """

    def __init__(self, dtype: str) -> None:
        real, bits = _REALS[dtype], ir.IntType(np.finfo(dtype).bits)
        super().__init__(
            f"scan_{dtype}", real, _I64, None, _I64, bits, None, _DOUBLE, _I32, _I64, None
        )
        self._values, bounds, spans, following, *rest = self.function.args
        self._addend, shift, statistics, self._lanes, tallies, stride = rest
        self._bits = self.bitcast(self._values, bits.as_pointer())
        self._shift = self.trunc(shift, bits)

        def take() -> Value:
            return self.atomic_rmw("add", following, _I64(1), "monotonic")

        with self.loop(take(), spans, take) as span:
            start, stop = self.read(bounds, span), self.read(bounds, span, 1)
            tally = self.place(tallies, self.mul(span, stride))
            row = [self.place(statistics, self.mul(span, _I64(4)), i) for i in range(4)]
            size = self.sub(stop, start)
            laned = self.icmp_signed(">=", size, _I64(_LANED_FROM))
            rest = self.select(laned, self.add(start, self.rounded_down(size)), start)
            with self.if_then(laned):
                self._count_vectors(start, rest, row)
                self._empty_lanes(tally)
            found = [*map(self.load, row)]
            with self.loop(rest, stop, 1, found) as at:
                self.increment(self.place(tally, self._slot(at, 0)))
                found[:] = self._with_finite(found, self.widened(self.read(self._values, at)))
            self._store_all(found, row)
        self.ret_void()

    def _count_vectors(self, start: Value, stop: Value, row: list[Value]) -> None:
        """Values are measured as if all were finite, and once more if their sum says otherwise."""
        real, zeros = self._values.type.pointee, ir.VectorType(_DOUBLE, _VECTOR)(None)
        extremes = [self.repeated(self.fptrunc(self.load(place), real)) for place in row[:2]]
        nothing = [*extremes, zeros, zeros]
        found = nothing.copy()
        with self.loop(start, stop, _VECTOR, found) as at:
            self._prefetch(self.place(self._values, at, _AHEAD))
            x = self.read_vector(self._values, at)
            found[:] = self._with(found, x, x, x)
            for first in range(0, _VECTOR, _GROUP):
                slots = [self._slot(at, first + i) for i in range(_GROUP)]
                for lane, slot in enumerate(slots, first):
                    self.increment(self.place(self._lanes, slot, lane % LANES * LANE_STRIDE))
        merged = self._merged(row, found)
        with self.if_else(self._is_finite(merged[2])) as (usual, otherwise):
            with usual:
                self._store_all(merged, row)
            with otherwise:
                with self.loop(start, stop, _VECTOR, nothing) as at:
                    nothing[:] = self._with_finite(nothing, self.read_vector(self._values, at))
                self._store_all(self._merged(row, nothing), row)

    def _empty_lanes(self, tally: Value) -> None:
        with self.loop(_I64(0), _I64(SLOTS), 4) as slot:
            narrow, wide = (ir.VectorType(kind, 4) for kind in (_I32, _I64))
            total = narrow(None)
            for lane in range(LANES):
                first = self.place(self._lanes, slot, lane * LANE_STRIDE)
                place = self.bitcast(first, narrow.as_pointer())
                total = self.add(total, self.load(place, align=1))
                self.store(narrow(None), place, align=1)
            place = self.bitcast(self.place(tally, slot), wide.as_pointer())
            self.store(self.add(self.load(place, align=1), self.zext(total, wide)), place, align=1)

    def _slot(self, at: Value, offset: int) -> Value:
        """Every bit pattern has one, so the count is in range whatever the memory holds."""
        bits = self.read(self._bits, at, offset)
        addend = self.read(self._addend, self.lshr(bits, self._shift))
        return self.lshr(self.add(bits, addend), self._shift)

    def _with(self, found: Sequence[Value], low: Value, high: Value, x: Value) -> list[Value]:
        """The min, max, sum and sum of squares in `found`, with more values."""
        wide = self.widened(x)
        sums = self.fadd(found[2], wide), self.plus_square(found[3], wide)
        return [self._extreme("<", found[0], low), self._extreme(">", found[1], high), *sums]

    def _with_finite(self, found: Sequence[Value], x: Value) -> list[Value]:
        finite = self._is_finite(x)
        others = found[0], found[1], x.type(None)
        return self._with(found, *(self.select(finite, x, other) for other in others))

    def _merged(self, row: Sequence[Value], vectors: Sequence[Value]) -> list[Value]:
        """The statistics that are stored in `row`, with those in each element of `vectors`."""
        low, high, total, squares = map(self.load, row)
        for a, b, c, d in zip(*map(self.elements, vectors), strict=True):
            low = self._extreme("<", low, self.widened(a))
            high = self._extreme(">", high, self.widened(b))
            total, squares = self.fadd(total, c), self.fadd(squares, d)
        return [low, high, total, squares]

    def _extreme(self, comparison: str, a: Value, b: Value) -> Value:
        return self.select(self.fcmp_ordered(comparison, a, b), a, b)

    def _is_finite(self, x: Value) -> Value:
        return self.fcmp_ordered("==", self.fsub(x, x), x.type(None))

    def _store_all(self, values: Sequence[Value], places: Sequence[Value]) -> None:
        for value, place in zip(values, places, strict=True):
            self.store(value, place)

    def _prefetch(self, place: Value) -> None:
        """A hint, which may name any address."""
        byte = ir.IntType(8).as_pointer()
        signature = ir.FunctionType(ir.VoidType(), [byte, _I32, _I32, _I32])
        prefetch = self.module.declare_intrinsic("llvm.prefetch", [byte], signature)
        self.call(prefetch, [self.bitcast(place, byte), _I32(0), _I32(3), _I32(1)])


def _squares(dtype: str) -> _Function:
    """`squares(values, size, total)` adds the squares of all the values to `total[0]`."""
    code = _Function(f"squares_{dtype}", _REALS[dtype], None, _DOUBLE)
    values, size, total = code.function.args
    rest, sums = code.rounded_down(size), [ir.VectorType(_DOUBLE, _VECTOR)(None)]
    with code.loop(_I64(0), rest, _VECTOR, sums) as at:
        sums[0] = code.plus_square(sums[0], code.widened(code.read_vector(values, at)))
    parts, sums[0] = code.elements(sums[0]), code.load(total)
    for part in parts:
        sums[0] = code.fadd(sums[0], part)
    with code.loop(rest, size, 1, sums) as at:
        sums[0] = code.plus_square(sums[0], code.widened(code.read(values, at)))
    code.store(sums[0], total)
    code.ret_void()
    return code


def _patterns(bits: int) -> _Function:
    """`patterns(values, size, rows, stride)` counts each bit pattern in one of four rows."""
    code = _Function(f"patterns_uint{bits}", ir.IntType(bits), None, _I32, None)
    values, size, rows, stride = code.function.args
    starts = [code.place(rows, code.mul(stride, _I64(row))) for row in range(_GROUP)]
    rest = code.rounded_down(size)
    with code.loop(_I64(0), rest, _VECTOR) as at:
        for first in range(0, _VECTOR, _GROUP):
            patterns = [code.read(values, at, first + row) for row in range(_GROUP)]
            for start, pattern in zip(starts, patterns, strict=True):
                code.increment(code.place(start, pattern))
    with code.loop(rest, size) as at:
        code.increment(code.place(rows, code.read(values, at)))
    code.ret_void()
    return code
