"""What a job's `build` yields, and what becomes of it."""

import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

from fastev import SummaryWriter
from fastev.pipeline.jobs import Job
from tests import readers
from tests.format.test_records import tensorboard_record


@pytest.mark.parametrize("step", [0, 300, -1])
def test_serialised_summaries_get_the_bytes_that_tensorboard_would_write(tmp_path, step):
    summaries = [Summary(value=[Summary.Value(tag="t" * n, simple_value=n)]) for n in range(600)]
    summaries.append(Summary())
    with SummaryWriter(tmp_path) as writer:
        serialised = [summary.SerializeToString() for summary in summaries]
        writer._pipeline.submit(Job("many", lambda: serialised, (step, 12.5)))
    events = [Event(wall_time=12.5, step=step, summary=summary) for summary in summaries]
    [file] = readers.event_files(tmp_path)
    expected = b"".join(tensorboard_record(event.SerializeToString()) for event in events)
    assert file.read_bytes().endswith(expected)
    assert readers.events(tmp_path)[1:] == events


def test_what_a_job_yielded_before_it_failed_is_written(tmp_path):
    def build():
        yield Summary(value=[Summary.Value(tag="a", simple_value=1)]).SerializeToString()
        raise KeyError("the second")

    with pytest.warns(UserWarning, match="the second"), SummaryWriter(tmp_path) as writer:
        writer._pipeline.submit(Job("half", build, (3, 12.5)))
    assert readers.scalars(tmp_path) == {"a": [(3, 1)]}
