"""Pickles that release a78203f made. The writers' directory in them is `/proc/self/cwd/run`."""

import pickle

import numpy as np
import pytest

from fastev import Histogram, SummaryWriter
from tests import readers
from tests.kernels.oracle import expected_buckets

PICKLES = readers.ROOT / "tests" / "golden" / "pickles"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: pickle.loads((PICKLES / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("again", [lambda w: w, lambda w: pickle.loads(pickle.dumps(w))])
def test_a_writer_logs_with_its_settings(load, tmp_path, again):
    with again(load("writer")) as writer:
        assert (writer.get_logdir(), writer.flush_secs) == ("run", 7)
        writer.add_scalar("a", 0.5, 1)
        writer.add_histogram("h", [0.5, 2.5, 2.5], 1)
    run = tmp_path / "run"
    assert [file.suffix for file in readers.event_files(run)] == [".old"]
    assert readers.scalars(run) == {"a": [(1, 0.5)]}
    assert readers.occupied(readers.histograms(run)["h"][0][1]) == {1: 1, 3: 2}


def test_the_tensorboardx_stand_in_keeps_its_ways(load, tmp_path):
    with load("tensorboardx_writer") as writer, writer.use_metadata(global_step=4):
        writer.add_scalar("a b", 0.5)
    assert readers.scalars(tmp_path / "run") == {"a_b": [(4, 0.5)]}


def test_a_stand_in_that_wrote_nothing_still_writes_nothing(load, tmp_path):
    with load("tensorboardx_writer_to_nowhere") as writer:
        writer.add_scalar("a", 0.5, 1)
    assert list(tmp_path.iterdir()) == []


def test_a_histogram_is_merged_and_logged(load, tmp_path):
    old = load("histogram")
    assert (old.num, old.zeros, old.nans, old.infs) == (5, 2, 1, 1)
    with SummaryWriter(tmp_path) as writer:
        writer.add_histogram("h", old + Histogram.of([7]), 0)
    [(_, proto)] = readers.histograms(tmp_path)["h"]
    values = np.array([-2.5, 0, 0, 1, 3, 7])
    assert readers.occupied(proto) == expected_buckets(values)
    assert (proto.min, proto.max, proto.sum) == (values.min(), values.max(), values.sum())
