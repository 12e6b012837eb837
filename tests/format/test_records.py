import math
import struct

import pytest
from crc32c import crc32c
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

from fastev.format.records import masked, record
from fastev.format.scalars import records_by_run, series

# The check value of CRC-32C, and the examples of RFC 3720, B.4.
VECTORS = [
    (b"123456789", 0xE3069283),
    (bytes(32), 0x8A9136AA),
    (b"\xff" * 32, 0x62A8AB43),
    (bytes(range(32)), 0x46DD794E),
    (bytes(range(31, -1, -1)), 0x113FDB5C),
]


def tensorboard_record(payload):
    length = struct.pack("<Q", len(payload))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (length, payload))


@pytest.mark.parametrize(("data", "crc"), VECTORS)
def test_known_checksums(data, crc):
    assert crc32c(data) == crc
    assert masked(crc) == masked_crc32c(data)
    assert record(data) == tensorboard_record(data)


scalar = st.tuples(
    st.text(max_size=150) | st.integers(100, 250).map("t".__mul__),
    st.floats(allow_nan=False) | st.just(math.nan),
    st.integers(-(2**63), 2**63 - 1) | st.sampled_from([0, 127, 128, 256, 2**14]),
    st.floats(1, 4e9) | st.floats(allow_nan=False).filter(bool),
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(scalar, min_size=1, max_size=5), st.sampled_from([1, 100]))
def test_scalars_have_the_bytes_that_tensorboard_would_write(scalars, repeats):
    expected = b""
    for tag, value, step, wall_time in scalars:
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
        event = Event(step=step, wall_time=wall_time, summary=summary)
        expected += tensorboard_record(event.SerializeToString())
    queued = [(series("", tag), *rest) for tag, *rest in scalars] * repeats
    assert list(records_by_run(queued)) == [("", expected * repeats, len(queued))]
