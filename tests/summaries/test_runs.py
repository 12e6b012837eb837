"""`add_scalars` and `add_hparams`, which write into sub-runs."""

import argparse
import collections
import dataclasses
import enum
import pathlib
import threading
import types

import numpy as np
import psutil
import pytest
import tbparse
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

import fastev
from tests.readers import scalars, values

START, END = "_hparams_/session_start_info", "_hparams_/session_end_info"


def hparams(run):
    [(_, value)] = values(run)[START]
    cells = parse_session_start_info_plugin_data(value.metadata.plugin_data.content).hparams
    return {name: getattr(cell, cell.WhichOneof("kind")) for name, cell in cells.items()}


def test_hparams_are_torchs_but_for_the_experiment(ours, torchs):
    def calls(writer):
        given = {"lr": 0.1, "n": 3, "name": "a\tb", "skipped": None, "t": torch.tensor([0.5])}
        writer.add_hparams(given, {"acc": 0.75}, {"n": [3, 4]}, "trial/1", 6)

    mine, theirs = (run(calls) / "trial/1" for run in (ours, torchs))
    assert hparams(mine) == hparams(theirs)
    assert set(values(theirs)) - set(values(mine)) == {"_hparams_/experiment"}
    assert values(mine)[END] == values(theirs)[END]
    assert scalars(mine) == scalars(theirs) == {"acc": [(6, 0.75)]}
    assert tbparse.SummaryReader(str(mine)).hparams.equals(
        tbparse.SummaryReader(str(theirs)).hparams
    )


def test_each_call_has_a_run_named_by_the_time(ours, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1700000000.5)
    run = ours(lambda w: [w.add_hparams({"n": n}, {}) for n in range(3)])
    trials = sorted(run.iterdir())
    assert [hparams(trial) for trial in trials] == [{"n": 0}, {"n": 1}, {"n": 2}]
    assert [float(trial.name) for trial in trials] == pytest.approx([1700000000.5] * 3, abs=1e-3)


@pytest.mark.parametrize("name", [".", "./", "{root}", "../{root.name}"])
def test_hparams_in_the_run_itself(ours, name):
    run = ours(lambda w: w.add_hparams({"a": 1}, {"m": 2}, run_name=name.format(root=w.log_dir)))
    assert (hparams(run), scalars(run)) == ({"a": 1}, {"m": [(0, 2)]})
    assert not any(path.is_dir() for path in run.iterdir())


def test_ordinary_values_are_coerced_and_nested_ones_flattened(ours):
    @dataclasses.dataclass
    class Schedule:
        warm_up: int = 5

    given = collections.OrderedDict(
        flag=True,
        numpy=types.MappingProxyType({"b": np.True_, "i": np.int64(4), "f": np.float32(0.5)}),
        tensor={"one": torch.tensor(2.0**17).bfloat16(), "two": torch.tensor([1, 2])},
        args=argparse.Namespace(betas=(np.float64(0.9), 0.99), schedule=Schedule(), none=None),
        sizes=[64, 32],
        names={"b", "a"},
        path=pathlib.PurePosixPath("/data"),
        mode=enum.Enum("Mode", "FAST").FAST,
        layer=torch.nn.ReLU,
        activation=torch.relu,
        dtype=torch.float16,
        seed=2**63 + 1,
        clip=np.inf,
        by_class={3: b"\xff"},
    )
    run = ours(lambda w: w.add_hparams(given, {"val": {"loss": torch.tensor(1.0)}}, run_name="."))
    expected = {
        "flag": True,
        "numpy/b": True,
        "numpy/i": 4.0,
        "numpy/f": 0.5,
        "tensor/one": 2.0**17,
        "tensor/two": "[1, 2]",
        "args/betas": "(0.9, 0.99)",
        "args/schedule/warm_up": 5.0,
        "sizes": "[64, 32]",
        "names": "['a', 'b']",
        "path": "/data",
        "mode": "FAST",
        "layer": "ReLU",
        "activation": "relu",
        "dtype": "torch.float16",
        "seed": "9223372036854775809",
        "clip": "inf",
        "by_class/3": r"\xff",
    }
    assert {k: repr(v) for k, v in hparams(run).items()} == {
        k: repr(v) for k, v in expected.items()
    }
    assert scalars(run) == {"val/loss": [(0, 1.0)]}


def test_other_hparams_for_the_same_run_warn(tmp_path):
    with fastev.SummaryWriter(tmp_path) as writer:
        for step in range(2):
            writer.add_hparams({"a": 1}, {"m": step}, run_name="r", global_step=step)
        with pytest.warns(UserWarning, match="only the first hyperparameters of the run 'r'"):
            writer.add_hparams({"a": 2}, {}, run_name="r")


def test_many_curves_share_threads_and_descriptors(tmp_path):
    threads, descriptors = threading.active_count(), psutil.Process().num_fds()
    with fastev.SummaryWriter(tmp_path) as writer:
        for step in range(3):
            writer.add_scalars("class", {key: key + step for key in range(150)}, step)
            writer.flush()
        assert threading.active_count() <= threads + 2
        assert psutil.Process().num_fds() <= descriptors + 40
    for key in range(150):
        assert scalars(tmp_path / f"class_{key}") == {"class": [(s, key + s) for s in range(3)]}


PIECES = ["..", ".", "/", "\\", "\0", "\n", "%", "~", "a", "é" * 70, "\udc80", "tfevents"]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=5).map("".join))
@example("../../x")
@example("x/../../y")
@example("{outside}/x")
def test_no_name_leaves_the_log_directory_or_loses_data(tmp_path_factory, name):
    outside = tmp_path_factory.mktemp("names")
    root, name = outside / "a/b/log", name.replace("{outside}", str(outside))
    with fastev.SummaryWriter(root) as writer:
        writer.add_scalars(name, {name: 1.0})
        writer.add_hparams({name: name}, {"m": 2.0}, run_name=name)
        writer.add_embedding([[1.0]], tag=name)
    files = [path for path in outside.rglob("*") if path.is_file()]
    assert all(root in path.parents for path in files)
    assert not [path for path in root.rglob("*tfevents*") if path.is_dir()]
    found = [scalars(run) for run in {path.parent for path in files}]
    assert sorted(n for run in found for points in run.values() for _, n in points) == [1.0, 2.0]
    assert len(list(root.glob("00000/*/tensors.tsv"))) == 1
