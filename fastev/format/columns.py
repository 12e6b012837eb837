"""Reading scalars and histograms back a column at a time, whoever wrote them.

After its time and step, an event of scalars repeats an earlier one but for the numbers. So such a
body is parsed once, with its numbers blanked, into a `Layout`. Any body that equals it outside
those bytes parses the same way, since they are opaque to protobuf. Hashes only propose which bodies
to compare. Histograms in the usual form are only located. All else is left for protobuf.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from fastev._proto.wire_pb2 import DT_DOUBLE, DT_FLOAT, Event, Summary
from fastev.format.framing import Block, every
from fastev.format.records import (
    COUNTS_KEY,
    HISTO_KEY,
    LIMITS_KEY,
    STATISTICS_KEYS,
    STEP_KEY,
    SUMMARY_KEY,
    TAG_KEY,
    TIME_KEY,
    VALUE_KEY,
)
from fastev.inputs.arrays import Array

# The bytes that open other members of a `Summary.Value`, and the numbers of a `TensorProto`.
_SIMPLE_KEY, _TENSOR_KEY, _METADATA_KEY = 0x15, 0x42, 0x4A
_NUMBER_KEYS = {DT_FLOAT: (0x22, 0x2A), DT_DOUBLE: (0x22, 0x32)}
_SHAPE_KEYS = (0x08, 0x12)

_LEAST_HISTOGRAM = 64  # A longer body has its first value looked at.
_LONG = 256  # Such a body is worth a round by itself.
_FEWEST = 16  # Shorter bodies that are worth a round.
_ROUNDS = 8
_MOST_KNOWN_BYTES = 1 << 23


class Layout(NamedTuple):
    """A body whose values are all single numbers of one width."""

    blank: bytes
    places: tuple[int, ...]  # Of the numbers' bytes.
    values: Sequence[Summary.Value]


class Group(NamedTuple):
    """Records with their numbers in the same places."""

    records: Array  # Ascending indices in the block.
    numbers: Array  # A row for each.
    which: Array  # Each one's index in `layouts`.
    layouts: list[Layout]
    firsts: list[int]  # The first record of each layout.


class Columns(NamedTuple):
    """The steps and times are of all records, but mean something only for those listed here."""

    steps: Array
    wall_times: Array
    groups: list[Group]
    histograms: Array  # For each, its record and the spans of its tag and its `HistogramProto`.


class Decoder:
    """Keeps layouts from one block and file to the next."""

    def __init__(self) -> None:
        self._known: dict[bytes, Layout | None] = {}
        self._by_length: dict[int, Layout] = {}  # The last that served.
        self._known_bytes = 0

    def columns(self, block: Block) -> Columns:
        _, data, starts, ends = block
        octets = np.frombuffer(data, np.uint8)
        stepped = octets.take(starts + 9) == STEP_KEY
        steps, bodies = _varints(octets, starts + 9 + stepped, stepped)
        lengths = ends - bodies
        usual = (octets.take(starts) == TIME_KEY) & (octets.take(bodies) == SUMMARY_KEY)
        usual &= lengths > 0
        long = np.flatnonzero(usual & (lengths >= _LEAST_HISTOGRAM))
        usual[long], histograms = _first_values(octets, long, bodies[long], ends[long])
        groups: list[Group] = []
        for records in _alike(np.where(usual, lengths, 0)):
            groups += self._groups(data, records, bodies, int(lengths[records[0]]))
        return Columns(steps, every(data, "<f8")[starts + 1], groups, histograms)

    def _groups(self, data: bytes, records: Array, bodies: Array, length: int) -> Iterator[Group]:
        """Each round takes the bodies that have their numbers where a sample has."""
        model = self._by_length.get(length)
        for attempt in range(_ROUNDS):
            if len(records) < (_FEWEST if length < _LONG else 1):
                return
            if model is None:
                sample = attempt * 7919 % len(records)
                start = bodies[records[sample]]
                if (model := _parsed(data[start : start + length])) is None:
                    records = np.delete(records, sample)
                    continue
            group, taken = self._like(model, data, records, bodies.take(records))
            if group.layouts:
                self._by_length[length] = group.layouts[0]
                yield group
            records, model = records[~taken], None

    def _like(
        self, model: Layout, data: bytes, records: Array, bodies: Array
    ) -> tuple[Group, Array]:
        length, count, places = len(model.blank), len(records), np.array(model.places)
        width = -(-length // 8) * 8
        rows = every(data, f"V{width}")[bodies].view(np.uint8).reshape(count, width)
        numbers = rows.take(places, axis=1).view(f"<f{len(places) // len(model.values)}")
        kept = np.zeros(width, np.uint8)
        kept[:length], kept[places] = 0xFF, 0
        words = rows.view(np.uint64)
        words &= kept.view(np.uint64)
        twins, taken = _twins(words)
        firsts = np.flatnonzero(twins == np.arange(count))
        layouts = [self._layout(blank[:length]) for blank in _each(rows[firsts])]
        fit = [one is not None and one.places == model.places for one in layouts]
        firsts = firsts[fit]
        index = np.full(count, -1)
        index[firsts] = np.arange(len(firsts))
        which = index.take(twins)
        taken &= which >= 0
        fitting = [one for one in itertools.compress(layouts, fit) if one]
        first_records = records[firsts].tolist()
        if not taken.all():
            records, numbers, which = records[taken], numbers[taken], which[taken]
        return Group(records, numbers, which, fitting, first_records), taken

    def _layout(self, blank: bytes) -> Layout | None:
        if blank not in self._known:
            if self._known_bytes > _MOST_KNOWN_BYTES:
                self._known, self._by_length, self._known_bytes = {}, {}, 0
            self._known[blank] = _parsed(blank)
            self._known_bytes += len(blank)
        return self._known[blank]


def _each(rows: Array) -> list[bytes]:
    return rows.view(f"V{rows.shape[1]}").ravel().tolist()  # type: ignore[no-any-return]


def _varints(octets: Array, at: Array, present: Array) -> tuple[Array, Array]:
    """The numbers at these places, or 0 where none is `present`, and the places after them."""
    numbers, more = np.zeros(len(at), np.int64), present
    for shift in range(0, 70, 7):
        if not more.any():
            break
        digits = octets.take(at, mode="clip") * more
        numbers |= (digits & 0x7F).astype(np.int64) << shift
        at, more = at + more, digits > 0x7F
    return numbers, at - more  # One that is too long ends at a byte that is no key.


def _first_values(octets: Array, records: Array, at: Array, ends: Array) -> tuple[Array, Array]:
    """Which of these bodies begin with what may be a number, and `Columns.histograms`."""
    sound = np.ones(len(at), np.bool_)

    def enter(at: Array, key: int, end: Array | None = None) -> tuple[Array, Array]:
        """The span of the field that begins here. With `end`, it has to be the last."""
        nonlocal sound
        sound &= octets.take(at, mode="clip") == key
        length, start = _varints(octets, at + 1, sound)
        sound &= (length >= 0) & (length <= ends - start if end is None else length == end - start)
        return start, start + length

    at, _ = enter(at, SUMMARY_KEY, ends)
    at, value_end = enter(at, VALUE_KEY)
    tag, tag_end = enter(at, TAG_KEY)
    key = octets.take(tag_end, mode="clip")
    numeric = sound & ((key == _SIMPLE_KEY) | (key == _TENSOR_KEY) | (key == _METADATA_KEY))
    sound &= (key == HISTO_KEY) & (value_end == ends)
    if not sound.any():
        return numeric, np.empty((0, 5), np.intp)
    at = proto = enter(tag_end, HISTO_KEY, ends)[0]
    for statistic in STATISTICS_KEYS:  # One that is zero is left out.
        at = at + 9 * (octets.take(at, mode="clip") == statistic)
    limits, middle = enter(at, LIMITS_KEY)
    counts, _ = enter(middle, COUNTS_KEY, ends)
    size = middle - limits
    opening = 2 + np.searchsorted([1 << 7, 1 << 14, 1 << 21, 1 << 28], size, "right")
    sound &= (size == ends - counts) & (size % 8 == 0) & (size > 0)
    sound &= (limits - at == opening) & (counts - middle == opening)  # No length is padded.
    return numeric, np.stack([records, tag, tag_end, proto, ends], axis=1)[sound]


def _alike(lengths: Array) -> list[Array]:
    """The indices of each length but 0."""
    order = narrowed(lengths).argsort(kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(lengths.take(order))) + 1)
    return [part for part in parts if lengths[part[0]]]


def narrowed(naturals: Array) -> Array:
    """In the least type that holds them. Up to 16 bits, numpy's stable sort takes linear time."""
    return naturals.astype(np.min_scalar_type(int(naturals.max(initial=0))))


def _twins(words: Array) -> tuple[Array, Array]:
    """For each row, the first one with its hash, and whether the two are equal."""
    count, width = words.shape
    bits = min(count.bit_length() + 3, 16)
    factors = _factors(width)
    hashes = words @ factors
    hashes ^= hashes >> np.uint64(29)
    hashes *= np.uint64(0x9E3779B97F4A7C15 + 2 * count)  # Another round has other collisions.
    slots = (hashes >> np.uint64(64 - bits)).view(np.int64)
    table = np.full(1 << bits, count)
    np.minimum.at(table, slots, np.arange(count))
    twins = table.take(slots)
    different = words != words.take(twins, axis=0)
    return twins, ~different.any(axis=1) if different.any() else np.ones(count, np.bool_)


@functools.lru_cache(maxsize=64)
def _factors(count: int) -> Array:
    return np.full(count, 0xD1342543DE82EF95, np.uint64).cumprod()


def _parsed(body: bytes) -> Layout | None:
    try:
        values = Event.FromString(body).summary.value
        [(_, start, end)] = _fields(body, 0, len(body))
        spans = [
            _number_in(body, value, start, end)
            for value, (_, start, end) in zip(values, _fields(body, start, end), strict=True)
        ]
    except (DecodeError, ValueError):
        return None
    if len({len(span) for span in spans}) != 1:
        return None
    return Layout(body, tuple(itertools.chain.from_iterable(spans)), values)


def _number_in(body: bytes, value: Summary.Value, start: int, end: int) -> range:
    """The bytes of a value's only number. Raises `ValueError` if it holds anything else."""
    [(key, start, end)] = (
        field for field in _fields(body, start, end) if field[0] not in (TAG_KEY, _METADATA_KEY)
    )
    if key == _SIMPLE_KEY:
        return range(start, end)
    tensor = value.tensor
    single = math.prod(dim.size for dim in tensor.tensor_shape.dim) == 1
    # Hyperparameters are in the metadata of a number that means nothing.
    if key == _TENSOR_KEY and single and value.metadata.plugin_data.plugin_name != "hparams":
        [(key, start, end)] = (f for f in _fields(body, start, end) if f[0] not in _SHAPE_KEYS)
        size = 4 if tensor.dtype == DT_FLOAT else 8
        if key in _NUMBER_KEYS.get(tensor.dtype, ()) and end - start == size:
            return range(start, end)
    raise ValueError("not a number")


def _fields(message: bytes, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """The key of each field of a message that protobuf has accepted, and its content's span."""
    while at < end:
        key, start = _varint(message, at)
        match key & 7:
            case 0:
                at = _varint(message, start)[1]
            case 1:
                at = start + 8
            case 2:
                length, start = _varint(message, start)
                at = start + length
            case 5:
                at = start + 4
            case _:
                raise ValueError("a group")
        yield key, start, at


def _varint(message: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    while message[at] > 0x7F:
        number |= (message[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return number | message[at] << shift, at + 1
