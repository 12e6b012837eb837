"""Threads, a signal handler and failing storage at once, also on Python without a GIL."""

import contextlib
import itertools
import os
import random
import signal
import sys
import sysconfig
import threading
import time

import numpy as np
import pytest

from fastev import SummaryWriter
from fastev.pipeline.buffers import BufferPool
from fastev.pipeline.totals import RunningTotal
from tests import readers
from tests.pipeline.scripts import script
from tests.sweeps import FULL_SWEEP

THREADS, CALLS = 4, 600
SEEDS = range(int(os.environ.get("FASTEV_TEST_STRESS", 3 if FULL_SWEEP else 1)))


@contextlib.contextmanager
def hasty_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        yield
    finally:
        sys.setswitchinterval(before)


def together(work):
    """`work(i)` on each of several threads, the first of which is this one."""
    others = [threading.Thread(target=work, args=[i]) for i in range(1, THREADS)]
    with hasty_switching():
        for thread in others:
            thread.start()
        work(0)
        for thread in others:
            thread.join()


def calls(seed, thread):
    """(step, kind, size, what follows the call)"""
    rng = random.Random(seed * THREADS + thread)
    for step in range(CALLS):
        kind = rng.choices(["scalar", "histogram", "text"], [6, 3, 1])[0]
        size = rng.choice([1, 500, 5000, 9000, 40_000])
        yield step, kind, size, rng.choices([None, "flush", "close"], [60, 2, 1])[0]


def stress(run, seed, limit, failing):
    """Prints how often the handler logged. Run it on the main thread of a process of its own."""
    writer = SummaryWriter(run, max_pending_bytes=limit)
    pipeline, handled = writer._pipeline, itertools.count()
    store, faults, repaired = pipeline._storer.store, random.Random(seed), threading.Event()

    def unreliable(run, records, append=store.append):
        if faults.random() < failing and not repaired.is_set():
            time.sleep(0.01)
            raise OSError("not now")
        append(run, records)

    def handler(*_):
        writer.add_histogram("handler", np.ones(5000), next(handled))
        if not repaired.is_set():
            signal.setitimer(signal.ITIMER_REAL, 0.005)

    def work(thread):
        for step, kind, size, then in calls(seed, thread):
            tag = f"{thread}/{kind}"
            if kind == "scalar":
                writer.add_scalar(tag, float(size), step)
            elif kind == "text":
                writer.add_text(tag, "x" * size, step)
            else:
                writer.add_histogram(tag, np.full(size, float(step)), step)
            assert 0 <= pipeline.pending_bytes < 4 * limit
            if then:
                getattr(writer, then)()

    store.append = unreliable
    signal.signal(signal.SIGALRM, handler)
    handler()
    together(work)
    repaired.set()
    signal.setitimer(signal.ITIMER_REAL, 0)
    writer.close()
    assert pipeline.pending_bytes == 0
    readers.eventually(lambda: threading.active_count() == 1)
    assert not (sysconfig.get_config_var("Py_GIL_DISABLED") and sys._is_gil_enabled())
    print(next(handled))


def size_in(value, step):
    """A histogram whose snapshot was mixed up with another's has values other than its step."""
    if value.HasField("histo"):
        return value.histo.num if value.histo.min == value.histo.max == step else None
    return value.simple_value + sum(map(len, value.tensor.string_val))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("limit", "failing"), [(1 << 20, 0), (1 << 28, 0.3), (1 << 19, 0.6)], ids=str
)
def test_every_event_is_written_once_and_in_order_or_reported(tmp_path, seed, limit, failing):
    code = f"""
        from tests.pipeline.test_stress import stress
        stress(run, {seed}, {limit}, {failing})
        assert all("cannot write" in text or "drop" in text for text in said), said
        reports = [text.split("; ")[1] for text in said if "can be written again" in text]
        print(sum(int(text.split()[0].replace(",", "")) for text in reports))
    """
    done = script(tmp_path, code)
    assert done.stderr == ""
    handled, dropped = map(int, done.stdout.split())
    found = {str(thread): [] for thread in [*range(THREADS), "handler"]}
    for event in readers.events(tmp_path):
        for value in event.summary.value:
            who, *kind = value.tag.split("/")[:2]
            found[who].append((event.step, *kind, size_in(value, event.step)))
    assert sum(map(len, found.values())) + dropped == THREADS * CALLS + handled
    assert bool(dropped) <= (failing and limit < 1 << 28)
    for who, points in found.items():
        assert [point[0] for point in points] == sorted({point[0] for point in points})
        if who != "handler":
            assert set(points) <= {call[:3] for call in calls(seed, int(who))}


def test_a_running_total_gives_each_change_a_place_of_its_own():
    total, seen = RunningTotal(), []
    together(lambda _: seen.extend([total.add(3) for _ in range(30_000)]))
    assert sorted(seen) == list(range(3, total.value() + 1, 3))
    assert total.value() == 3 * 30_000 * THREADS


def test_a_pool_keeps_its_limit_and_ends_at_nothing():
    pool, lent, most = BufferPool(), set(), []

    def work(thread):
        rng = random.Random(thread)
        for _ in range(10_000):
            if buffer := pool.take(rng.choice([1000, 3000]), limit=7000):
                lent.add(buffer)
                most.append(sum(each.data.size for each in lent.copy()))
                lent.remove(buffer)
                if rng.random() < 0.5:
                    pool.give(buffer)

    together(work)
    pool.clear()
    assert pool.nbytes() == 0
    assert 3000 <= max(most) <= 7000
