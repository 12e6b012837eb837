"""Random calls, flushes, closes and faults, against a plain list of what was logged."""

import resource
import shutil
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from fastev import SummaryWriter
from tests import readers

UNLIMITED = resource.getrlimit(resource.RLIMIT_FSIZE)


class Logging(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.run = self.root / "run"
        self.writer = SummaryWriter(self.run, strict=True, max_pending_bytes=1 << 20)
        self.logged = []
        self.fault = None

    def expect(self, tag, number):
        self.logged.append((len(self.logged), tag, number))
        return len(self.logged) - 1

    @rule(count=st.sampled_from([1, 3, 60]))
    def scalars(self, count):
        for number in range(count):
            self.writer.add_scalar("s", float(number), self.expect("s", number))

    @rule(size=st.sampled_from([1, 10_000, 200_000]))
    def histogram(self, size):
        self.writer.add_histogram("h", np.ones(size), self.expect("h", size))

    @rule(length=st.integers(0, 2000))
    def text(self, length):
        self.writer.add_text("t", "x" * length, self.expect("t/text_summary", length))

    @rule(close=st.booleans())
    def settle(self, close):
        try:
            self.writer.close() if close else self.writer.flush()
        except OSError:
            assert self.fault
        else:
            assert self.on_disk() == self.logged

    @precondition(lambda self: not self.fault)
    @rule(room=st.integers(0, 300))
    def fill_the_disk(self, room):
        sizes = [file.stat().st_size for file in readers.event_files(self.run)]
        self.fault = True
        resource.setrlimit(resource.RLIMIT_FSIZE, (sum(sizes[-1:]) + room, UNLIMITED[1]))

    @precondition(lambda self: self.fault)
    @rule()
    def repair(self):
        resource.setrlimit(resource.RLIMIT_FSIZE, UNLIMITED)
        self.fault = None

    def on_disk(self):
        return [
            (event.step, v.tag, v.simple_value + v.histo.num + sum(map(len, v.tensor.string_val)))
            for event in readers.events(self.run)
            for v in event.summary.value
        ]

    def teardown(self):
        self.repair()
        self.settle(close=True)
        shutil.rmtree(self.root)


def check():
    options = settings(derandomize=True, deadline=None, max_examples=40, stateful_step_count=25)
    run_state_machine_as_test(Logging, settings=options)


def test_random_histories():
    """In a process of its own, because the limit on file sizes holds for a whole process."""
    code = "from tests.pipeline.test_model import check; check()"
    assert "cannot write" in readers.python(code, cwd=readers.ROOT).stderr
