"""That the benchmark runs and checks what it says. Its figures are not judged here."""

import contextlib
import json
import subprocess
import sys

import numpy as np
import pytest

import fastev
from fastev import SummaryWriter
from fastev.bench import training
from fastev.bench.agreement import check_agreement


def test_a_quick_run_reports_every_figure(tmp_path):
    command = [sys.executable, "-m", "fastev", "bench", "--quick", "--json", "out.json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "until closed" in done.stdout
    assert [file.name for file in tmp_path.iterdir()] == ["out.json"]
    report = json.loads((tmp_path / "out.json").read_text())
    assert len(report["workloads"]) == 12
    for workload in report["workloads"] + report["fresh_workloads"]:
        assert {"torch", "fastev"} <= set(workload["writers"])
        for figures in workload["writers"].values():
            assert 0 < figures["in_calls"]["median"] < figures["until_closed"]["median"]
            assert figures["cpu"]["median"] > 0
            assert figures["bytes"] > 0
    assert list(report["training"]["loops"]) == ["bare", "hook recipe", "watch"]
    assert list(report["fresh_training"]["loops"]) == ["bare", "watch"]
    assert list(report["steps"]) == ["MLP", "narrow GPT-2"]
    for step in report["steps"].values():
        assert step["low"] <= step["usual"] <= step["high"]
        assert {"bare", "sampled", "logged", "all"} <= set(step)
    assert report["hardware"]["cores"] >= 1


@pytest.mark.parametrize(
    "log",
    [
        lambda writer, x: writer.add_scalar("a", x),
        lambda writer, x: writer.add_histogram("a", [0, x, 1]),
        lambda writer, x: writer.add_image("a", np.full((3, 2, 2), x)),
        lambda writer, x: writer.add_embedding(np.full((2, 2), x)),
    ],
)
def test_the_check_notices_different_data(tmp_path, log):
    for name, x in (("one", 0.25), ("same", 0.25), ("other", 0.5)):
        with SummaryWriter(tmp_path / name) as writer:
            log(writer, x)
    check_agreement(tmp_path / "one", tmp_path / "same")
    with pytest.raises(RuntimeError, match="did not write the same"):
        check_agreement(tmp_path / "one", tmp_path / "other")


@pytest.mark.parametrize("less", [{"grads": False}, {"activations": False}, {"every": 2}])
def test_the_training_comparison_notices_a_watcher_that_logs_less(less):
    @contextlib.contextmanager
    def watching(model, optimizer, run, every):
        options = {"optimizer": optimizer, "every": every, **less}
        with SummaryWriter(run) as writer, fastev.watch(model, writer, **options):
            yield lambda step: None

    with pytest.raises(RuntimeError, match="did not write the same"):
        training.compare_training({"watch": watching}, steps=1, every=1, rounds=1, device="cpu")
