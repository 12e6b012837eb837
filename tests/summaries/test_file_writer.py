"""What other libraries reach for."""

import copy
import os
import shutil

import numpy as np
import pytest
import tensorboardX.summary
import torch
from tensorboard.compat.proto.event_pb2 import Event, LogMessage
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter as TorchWriter
from torch.utils.tensorboard import summary
from torch.utils.tensorboard._pytorch_graph import graph

import fastev
from tests.readers import events, histograms, occupied, scalars


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_ready_made_messages_arrive_as_with_torch(ours, torchs):
    messages = [*summary.hparams({"lr": 0.1}, {"m": 0}), summary.image("i", np.eye(2), 1, "HW")]
    messages.append(Summary(value=[Summary.Value(tag="s", node_name="n", simple_value=0)]))
    profile = graph(torch.nn.ReLU(), torch.ones(1))

    def calls(writer):
        for step, message in enumerate(messages):
            writer.file_writer.add_summary(message, step, 5.0)
        writer._get_file_writer().add_event(
            Event(step=3, log_message=LogMessage(message="x")), None, 6
        )
        writer._get_file_writer().add_event(Event(step=3, summary=messages[-1]), 0, 7)
        writer._get_file_writer().add_graph(profile, 8)
        writer.file_writer.flush()
        assert len(events(writer.file_writer.get_logdir())) == 10

    assert events(ours(calls))[1:] == events(torchs(calls))[1:]


def test_any_librarys_message_or_its_bytes_as_it_was_at_the_call(ours):
    message = tensorboardX.summary.scalar("s", 1.0)

    def calls(writer):
        writer.file_writer.add_summary(message, 1)
        message.value[0].simple_value = 2.0
        writer.file_writer.add_summary(message.SerializeToString(), 2)

    assert scalars(ours(calls)) == {"s": [(1, 1.0), (2, 2.0)]}


def test_a_copied_event_keeps_its_time(ours):
    event = Event(wall_time=12.5, step=3, summary=summary.scalar("s", 1.0))
    assert events(ours(lambda w: w.file_writer.add_event(event)))[1:] == [event]


def test_a_copy_has_a_file_writer_of_its_own(tmp_path):
    with fastev.SummaryWriter(tmp_path) as writer:
        assert writer.logdir == writer.log_dir == tmp_path
        writer.file_writer.add_summary(summary.scalar("s", 1.0), 1)
        with copy.deepcopy(writer) as twin:
            twin.file_writer.add_summary(summary.scalar("s", 2.0), 2)
    assert len(list(tmp_path.iterdir())) == 2
    assert sorted(scalars(tmp_path)["s"]) == [(1, 1.0), (2, 2.0)]


def test_default_bins_are_torchs_and_can_be_replaced(tmp_path, ours, torchs):
    with fastev.SummaryWriter(tmp_path) as mine, TorchWriter(tmp_path) as theirs:
        assert mine.default_bins == theirs.default_bins

    def calls(writer):
        writer.add_histogram("h", np.arange(9.0), 0, writer.default_bins)
        writer.default_bins = [0, 4, 10]
        writer.add_histogram("h", np.arange(9.0), 1)

    found, expected = (
        [occupied(h) for _, h in histograms(run(calls))["h"]] for run in (ours, torchs)
    )
    assert found == expected and found[1] == {4: 4, 10: 5}


def test_all_writers_has_torchs_directories_and_each_logs_to_its_own(ours, torchs):
    listed = []

    def calls(writer):
        writer.add_scalars("a/b", {"c": 1.0, "d": torch.tensor(2.0)}, 0)
        writer.add_hparams({"lr": 1}, {"m": 1}, run_name="trial")
        listed.append([os.path.relpath(folder, writer.log_dir) for folder in writer.all_writers])
        for folder, each in writer.all_writers.items():
            each.add_summary(summary.scalar("s", len(os.path.relpath(folder, writer.log_dir))), 1)
            each.flush()
            assert os.path.dirname(each.event_writer._file_name) == each.get_logdir() == folder
        writer.close()
        writer.file_writer = writer.all_writers = None
        writer._get_file_writer().add_summary(summary.scalar("s", 0), 2)

    found, expected = (
        [scalars(run / n) for n in listed[-1]] for run in (ours(calls), torchs(calls))
    )
    assert listed == [[".", "a_b_c", "a_b_d"]] * 2 and found == expected


def test_the_named_file_can_be_uploaded_after_each_flush(ours, torchs, tmp_path):
    def calls(writer):
        (bucket := writer.log_dir / "bucket").mkdir()
        assert os.path.isfile(writer.file_writer.event_writer._file_name)
        for step in range(3):
            writer.add_scalar("s", step, step)
            writer.flush()
            shutil.copy(writer.file_writer.event_writer._file_name, bucket)
            writer.close()

    assert scalars(ours(calls) / "bucket") == scalars(torchs(calls) / "bucket") != {}
