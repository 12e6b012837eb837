"""Sharing snapshots and their counting among cores changes nothing that is written."""

import collections
import contextlib
import functools
import threading

import numpy as np
import pytest

from fastev import Histogram, SummaryWriter
from fastev.inputs.arguments import stamp
from fastev.kernels import numpy_kernel
from fastev.pipeline.jobs import Job, prepare_together
from fastev.pipeline.outgoing import Barrier
from fastev.runtime import threads
from tests import readers
from tests.kernels.oracle import assert_exact, expected_buckets
from tests.kernels.test_exactness import sample


@pytest.fixture
def three_cores(monkeypatch):
    monkeypatch.setattr(threads, "thread_limit", lambda: 3)


@contextlib.contextmanager
def backlog(run):
    """A writer whose background starts on nothing until the block ends."""
    go = threading.Event()
    with SummaryWriter(run) as writer:
        writer._recorder.defer("hold", lambda: go.wait(60) and [], stamp(0))
        try:
            yield writer
        finally:
            go.set()


@pytest.mark.usefixtures("three_cores")
def test_a_backlog_is_written_exactly_and_in_order(tmp_path):
    rng = np.random.default_rng(0)
    sizes = [*rng.choice([10, 40_000, 90_000], 150), 700_000, 5_000_000, 40_000]
    tensors = [rng.standard_normal(size, np.float32) for size in sizes]
    with backlog(tmp_path) as writer:
        for step, tensor in enumerate(tensors):
            writer.add_histogram("h", tensor, step)
            writer.add_scalar("s", step, step)
    written = [(e.step, value.tag) for e in readers.events(tmp_path) for value in e.summary.value]
    assert written == [(step, tag) for step in range(len(sizes)) for tag in "hs"]
    for (_, proto), tensor in zip(readers.histograms(tmp_path)["h"], tensors, strict=True):
        assert readers.occupied(proto) == expected_buckets(tensor)


@pytest.mark.usefixtures("three_cores")
def test_waiting_tensors_get_one_core_each_and_are_counted_once(tmp_path, monkeypatch):
    meeting, cores, count = threading.Barrier(3, timeout=20), [], numpy_kernel.count

    def count_in_company(*arguments):
        meeting.wait()
        cores.append(threads.cores_to_use())
        return count(*arguments)

    monkeypatch.setattr(numpy_kernel, "count", count_in_company)
    monkeypatch.setattr("fastev.pipeline.jobs._AHEAD_SECONDS", 60)
    with backlog(tmp_path) as writer:
        for step in range(3):
            writer.add_histogram("h", np.ones(1 << 20), step)
        writer._recorder.pipeline.encoder.queue.append(Barrier(False))  # As a flush would.
    assert cores == [1, 1, 1]
    assert [proto.num for _, proto in readers.histograms(tmp_path)["h"]] == [1 << 20] * 3


@pytest.mark.usefixtures("three_cores")
@pytest.mark.parametrize("awaited", [False, True])
def test_one_core_is_left_to_the_caller_until_it_waits(awaited, monkeypatch):
    counts = []
    monkeypatch.setattr("fastev.pipeline.jobs.run_together", lambda _, count: counts.append(count))
    first, *rest = (Job("h", list, stamp(0), prepare=list) for _ in range(200))
    prepare_together(first, collections.deque(rest + [Barrier(False)] * awaited))
    assert counts == [3 if awaited else 2]


@pytest.mark.usefixtures("three_cores")
@pytest.mark.parametrize("awaited", [False, True])
def test_a_lone_tensor_takes_spare_cores_only_if_it_is_awaited(awaited):
    cores = []
    job = Job("h", list, stamp(0), prepare=lambda: cores.append(threads.cores_to_use()))
    prepare_together(job, collections.deque([Barrier(False)] * awaited))
    if job.prepare:  # As its `build` would.
        job.prepare()
    assert cores == [3 if awaited else 1]


@pytest.mark.usefixtures("three_cores")
def test_a_job_that_fails_early_is_reported_as_itself_and_costs_no_other(tmp_path):
    fail = functools.partial(bytes, 1 << 62)
    with pytest.warns(UserWarning) as caught, backlog(tmp_path) as writer:
        writer.add_histogram("h", np.ones(50_000), 0)
        writer._recorder.pipeline.submit(Job("bad", fail, stamp(7), prepare=fail))
        writer.add_histogram("h", np.ones(50_000), 1)
    assert ["'bad' at step 7: MemoryError" in str(each.message) for each in caught] == [True]
    assert [step for step, _ in readers.histograms(tmp_path)["h"]] == [0, 1]


@pytest.mark.usefixtures("three_cores")
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.ravel()[1:],
        lambda x: x[None, :, None, ::-1],
        lambda x: x.T[1:],
        lambda x: x.reshape(2, -1)[:, 1:],
    ],
)
def test_a_large_snapshot_of_any_layout(tmp_path, view):
    values = view(np.random.default_rng(0).standard_normal((1802, 1801)))
    counts = expected_buckets(values)
    with backlog(tmp_path) as writer:
        writer.add_histogram("h", values, 0)
        values[...] = 0
    [(_, proto)] = readers.histograms(tmp_path)["h"]
    assert readers.occupied(proto) == counts


def test_a_bad_setting_raises_at_the_call(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTEV_THREADS", "0")
    with SummaryWriter(tmp_path) as writer, pytest.raises(ValueError, match="FASTEV_THREADS"):
        writer.add_histogram("h", np.ones(50_000), 0)


@pytest.mark.parametrize("name", ["numpy", "jit"])
@pytest.mark.parametrize("kind", ["half zeros", "mostly one value", "nonfinite"])
def test_several_chunks_on_each_of_several_cores(name, kind, monkeypatch):
    monkeypatch.setenv("FASTEV_KERNEL", name)
    monkeypatch.setattr("fastev.runtime.threads.thread_limit", lambda: 2)
    values = sample(kind, 2_500_003, np.float32)
    assert_exact(Histogram.of(values), values)
