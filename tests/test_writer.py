"""The writer's constructor, life cycle, scalars, text and histograms, without torch."""

import decimal
import enum
import fractions
import math
import os
import re
import socket
import threading
import time
import tracemalloc

import numpy as np
import pytest

from fastev import Histogram, SummaryWriter
from tests import readers
from tests.kernels.oracle import EDGES, expected_buckets
from tests.readers import eventually, occupied

NORMAL = np.random.default_rng(0).standard_normal(1000)


@pytest.fixture
def writer(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        yield writer


def one_histogram(writer, values, **options):
    writer.add_histogram("h", values, **options)
    writer.flush()
    return readers.histograms(writer.log_dir)["h"][-1][1]


def test_the_default_directory_and_file_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    host = re.escape(socket.gethostname())
    with SummaryWriter(comment="-lr", filename_suffix=".x") as writer:
        monkeypatch.chdir("/")
        writer.add_scalar("a", 1)
    assert re.fullmatch(rf"runs/\w{{3}}\d\d_\d\d-\d\d-\d\d_{host}-lr", writer.get_logdir())
    [file] = readers.event_files(tmp_path / writer.log_dir)
    assert re.fullmatch(
        rf"events\.out\.tfevents\.\d{{10}}\.{host}\.{os.getpid()}\.\d+\.x", file.name
    )
    assert readers.events(file.parent)[0].file_version == "brain.Event:2"


@pytest.mark.parametrize("spell", [str, lambda p: p, lambda p: f"{p}/", lambda p: f"file://{p}"])
def test_the_directory_is_made_at_once_and_the_file_at_the_first_event(tmp_path, spell):
    run = tmp_path / "a b" / "实验"
    writer = SummaryWriter(spell(run), comment="unused")
    writer.flush()
    writer.close()
    assert writer.get_logdir() == spell(run)
    assert list(run.iterdir()) == []
    writer.add_scalar("a", 1)
    writer.close()
    assert len(readers.event_files(run)) == 1


@pytest.mark.parametrize(
    ("call", "run"),
    [
        (lambda w: w.add_scalar("a", 1.0, 0), ""),
        (lambda w: w.add_histogram("h", np.ones(3_000_000)), ""),
        (lambda w: w.add_text("t", "x"), ""),
        (lambda w: w.add_scalars("a", {"b": 1.0}), "a_b"),
    ],
)
def test_the_file_exists_when_the_first_call_returns(writer, tmp_path, call, run):
    call(writer)
    assert [file.parent for file in tmp_path.rglob("*tfevents*")] == [tmp_path / run]


def test_an_unusable_directory_raises_at_construction(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        SummaryWriter(tmp_path / "file" / "run")


@pytest.mark.parametrize(
    "option",
    [
        {"filename_suffix": "/../x"},
        {"max_pending_bytes": 0},
        {"flush_secs": -1},
        {"storage_timeout": 0},
    ],
)
def test_bad_settings_are_named(tmp_path, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        SummaryWriter(tmp_path, **option)


def test_events_arrive_without_flush(writer, tmp_path):
    for count in (1, 2, 3):
        writer.add_scalar("a", 1.0, count)
        eventually(lambda n=count: len(readers.scalars(tmp_path).get("a", ())) == n)


def test_reopened_files_sort_in_order_past_the_tenth(writer, tmp_path):
    for step in range(12):
        writer.add_scalar("a", step, step)
        writer.close()
    assert len(readers.event_files(tmp_path)) == 12
    assert [point.step for point in readers.accumulator(tmp_path).Scalars("a")] == list(range(12))


def test_close_leaves_no_thread_and_no_descriptor(tmp_path):
    threads, descriptors = set(threading.enumerate()), len(os.listdir("/proc/self/fd"))
    with SummaryWriter(tmp_path) as writer:
        writer.add_histogram("h", np.zeros(100_000))
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    eventually(lambda: set(threading.enumerate()) <= threads, seconds=3)


class Tag(str, enum.Enum):
    LOSS = "loss"


@pytest.mark.parametrize(
    ("tag", "shown"),
    [(tag, tag) for tag in ["train loss", "损失/训练", "/a//b/", "../x", "a\nb", "x" * 300, ""]]
    + [(Tag.LOSS, "loss"), (np.str_("np"), "np"), (b"bytes", "bytes"), ("a\udcff", "a\\udcff")],
)
def test_any_tag(writer, tmp_path, tag, shown):
    writer.add_scalar(tag, 1.0, 0)
    writer.add_scalar(tag, 2.0, 1)
    writer.flush()
    assert readers.scalars(tmp_path) == {shown: [(0, 1), (1, 2)]}


NUMBERS = [
    *[(value, 2) for value in (2, 2.0, "2", np.float16(2), np.int64(2), np.array([[2.0]]), [2])],
    (fractions.Fraction(1, 2), 0.5),
    (decimal.Decimal("0.5"), 0.5),
    (True, 1),
    (0.0, 0),
    (1e39, math.inf),
    (-(10**400), -math.inf),
]


def test_scalars_of_any_type(writer, tmp_path):
    for step, (value, _) in enumerate(NUMBERS):
        writer.add_scalar("a", value, step)
    writer.add_scalar("nan", math.nan)
    writer.flush()
    found = readers.scalars(tmp_path)
    assert found["a"] == [(step, number) for step, (_, number) in enumerate(NUMBERS)]
    assert math.isnan(found["nan"][0][1])


def test_steps_and_wall_times(writer, tmp_path):
    before = time.time()
    for step in (None, -3, 2.9, np.int32(7), np.array([8]), 2**63 - 1):
        writer.add_scalar("a", 1.0, step)
    writer.add_scalar("a", 1.0, 0, walltime=12.5)
    writer.flush()
    points = readers.accumulator(tmp_path).Scalars("a")
    assert [point.step for point in points] == [0, -3, 2, 7, 8, 2**63 - 1, 0]
    assert all(before <= point.wall_time <= time.time() for point in points[:-1])
    assert points[-1].wall_time == 12.5


BAD_CALLS = {
    "one number": lambda w: w.add_scalar("t", [1, 2]),
    "add_text": lambda w: w.add_scalar("t", "high"),
    "NoneType": lambda w: w.add_scalar("t", None),
    "complex": lambda w: w.add_scalar("t", 1j),
    "64 bits": lambda w: w.add_scalar("t", 1.0, 2**63),
    "step": lambda w: w.add_scalar("t", 1.0, math.nan),
    "walltime": lambda w: w.add_scalar("t", 1.0, 0, math.nan),
    "real numbers": lambda w: w.add_histogram("t", ["1", "2"]),
    "complex128": lambda w: w.add_histogram("t", np.ones(2, complex)),
    "dict": lambda w: w.add_histogram("t", {"a": 1}),
    "increase": lambda w: w.add_histogram("t", [1], bins=[2, 1]),
    "sturges": lambda w: w.add_histogram("t", [1], bins="best"),
    "1,000,000": lambda w: w.add_histogram("t", [1], bins=10**9),
    "max_bins": lambda w: w.add_histogram("t", [1], max_bins=0),
    "equally long": lambda w: w.add_histogram_raw("t", 0, 1, 1, 1, 1, [1, 2], [1]),
    "string": lambda w: w.add_text("t", 5),
    "real": lambda w: w.add_metrics({"fine": 1, "t": None}),
    "str": lambda w: w.add_histograms({"fine": [1], "t": "text"}),
}


@pytest.mark.parametrize("cause", BAD_CALLS)
def test_bad_input_raises_at_the_call_with_its_tag_and_logs_nothing(writer, tmp_path, cause):
    writer.add_scalar("before", 1)
    with pytest.raises((TypeError, ValueError), match=f"'t'.*{cause}"):
        BAD_CALLS[cause](writer)
    writer.add_scalar("after", 1)
    writer.flush()
    assert list(readers.values(tmp_path)) == ["before", "after"]


def test_a_step_at_once(writer, tmp_path):
    writer.add_metrics({"a": 1, "b": np.float32(2)}, 5)
    writer.add_histograms({"c": [1, 2], "d": NORMAL}, 5)
    writer.flush()
    assert readers.scalars(tmp_path) == {"a": [(5, 1)], "b": [(5, 2)]}
    found = readers.histograms(tmp_path)
    assert {tag: (step, h.num) for tag, [(step, h)] in found.items()} == {
        "c": (5, 2),
        "d": (5, 1000),
    }


def test_events_keep_the_order_of_the_calls(tmp_path):
    with SummaryWriter(tmp_path, max_pending_bytes=1 << 20) as writer:
        for step, size in enumerate([50_000, 3, 400_000, 3, 50_000] * 3):
            writer.add_histogram("h", np.ones(size), step)
            writer.add_scalar("s", 1.0, step)
    assert [event.step for event in readers.events(tmp_path)[1:]] == sorted([*range(15)] * 2)


@pytest.mark.parametrize("size", [10, 300_000])
def test_the_value_at_the_time_of_the_call_is_logged(writer, tmp_path, size):
    values = np.zeros((size, 2), np.float32).T
    for step in range(20):
        values[:] = step
        writer.add_histogram("h", values, step)
    writer.flush()
    found = [(h.min, h.max, h.num) for _, h in readers.histograms(tmp_path)["h"]]
    assert found == [(step, step, 2 * size) for step in range(20)]


def test_a_histogram_is_written_to_display_right(writer):
    proto = one_histogram(writer, NORMAL)
    assert occupied(proto) == expected_buckets(NORMAL)
    assert (proto.bucket_limit[0], proto.bucket[0]) == (NORMAL.min(), 0)
    assert proto.bucket[1] and proto.bucket[-1]
    assert all(a or b for a, b in zip(proto.bucket, proto.bucket[1:], strict=False))
    # Each occupied bucket but the first still starts at its own left edge.
    for left, right, count in zip(
        proto.bucket_limit[1:], proto.bucket_limit[2:], proto.bucket[2:], strict=False
    ):
        assert not count or EDGES[EDGES.searchsorted(right) - 1] == left


def test_values_beyond_the_default_edges_go_in_an_outer_bucket(writer):
    proto = one_histogram(writer, [-1e30, 1e21, 1e25])
    assert occupied(proto) == {EDGES[0]: 1, 1e25: 2}
    assert list(proto.bucket_limit) == sorted(proto.bucket_limit)


def test_explicit_edges_leave_values_out(writer):
    proto = one_histogram(writer, [-5, 0.5, 2.5, 9], bins=[0, 1, 2, 3])
    assert (list(proto.bucket_limit), list(proto.bucket)) == ([0, 1, 2, 3], [0, 1, 0, 1])
    assert (proto.min, proto.max, proto.num) == (-5, 9, 4)
    assert occupied(one_histogram(writer, [7], bins=[0, 1])) == {}


@pytest.mark.parametrize("bins", ["tensorflow", 30, 59, 60, 61])
@pytest.mark.parametrize("max_bins", [1, 7, 30])
def test_max_bins_is_a_bound(writer, bins, max_bins):
    proto = one_histogram(writer, NORMAL, bins=bins, max_bins=max_bins)
    assert max_bins / 2 <= len(proto.bucket[1:]) <= max_bins
    assert list(proto.bucket[1:]) == list(np.histogram(NORMAL, proto.bucket_limit)[0])


def test_nonfinite_values_are_reported_from_the_first_step_with_any(writer, tmp_path):
    for step, values in enumerate([[1], [1, 2, math.nan], [math.inf, math.nan], [3]]):
        writer.add_histogram("h", values, step)
    writer.flush()
    assert readers.scalars(tmp_path) == {"h/nonfinite": [(1, 1), (2, 2), (3, 0)]}
    found = [(step, h.min, h.max, h.sum) for step, h in readers.histograms(tmp_path)["h"]]
    assert found == [(0, 1, 1, 1), (1, 1, 2, 3), (3, 3, 3, 3)]


def test_empty_input_warns_once_and_logs_nothing(writer, tmp_path):
    with pytest.warns(UserWarning, match="'h' has no values") as caught:
        writer.add_histogram("h", [])
        writer.add_histogram("h", np.zeros((0, 3)), bins=4)
        writer.flush()
    assert len(caught) == 1
    assert readers.values(tmp_path) == {}


def test_a_merged_histogram_is_logged_like_its_values(writer):
    merged = Histogram.of(NORMAL[:300]) + Histogram.of(NORMAL[300:])
    assert occupied(one_histogram(writer, merged)) == occupied(one_histogram(writer, NORMAL))
    with pytest.raises(ValueError, match="different edges"):
        merged + Histogram.of(NORMAL, bins=10)


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("bins", ["tensorflow", 30])
def test_a_gibibyte_is_reduced_where_it_is(writer, bins):
    values = np.broadcast_to(NORMAL[:512], (1 << 18, 512))
    assert values.nbytes == 1 << 30
    assert (
        peak_bytes(lambda: (writer.add_histogram("h", values, bins=bins), writer.flush()))
        < 64 << 20
    )
    assert readers.histograms(writer.log_dir)["h"][0][1].num == values.size


def test_snapshots_stay_within_the_bound(tmp_path):
    values = np.ones(1 << 18)

    def log():
        with SummaryWriter(tmp_path, max_pending_bytes=8 << 20) as writer:
            for step in range(60):
                writer.add_histogram("h", values[: values.size - 3000 * step], step)

    assert peak_bytes(log) < (8 + 8) << 20  # With the kernel's scratch on two threads.
    assert len(readers.histograms(tmp_path)["h"]) == 60


def test_idle_buffers_are_freed_while_scalars_flow(writer):
    values = np.ones(4 << 20)
    tracemalloc.start()
    try:
        writer.add_histogram("h", values)
        writer.flush()
        assert tracemalloc.get_traced_memory()[0] > values.nbytes
        eventually(
            lambda: writer.add_scalar("a", 1) or tracemalloc.get_traced_memory()[0] < 8 << 20
        )
    finally:
        tracemalloc.stop()
