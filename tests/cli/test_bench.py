"""That the benchmark runs and checks what it says. Its figures are not judged here."""

import contextlib
import copy
import json
import runpy
import subprocess
import sys

import crc32c
import numpy as np
import pytest
import torch

import fastev
from fastev import SummaryWriter
from fastev.bench import fresh, models, training
from fastev.bench.agreement import check_agreement
from fastev.bench.command import bench
from tests.readers import ROOT, python
from tests.sweeps import FULL_SWEEP


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """torch's threads spin, which makes small steps crawl while other tests have the cores."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def small_models(monkeypatch):
    model, batch, optimizer = models.cnn()
    monkeypatch.setattr(training, "cnn", lambda: (copy.deepcopy(model[:2]), batch[:1], optimizer))
    monkeypatch.setattr(models, "narrow_gpt2", lambda: models.gpt2(64, 12, 1, 12, (1, 8)))


def test_a_quick_run_reports_every_figure(tmp_path, monkeypatch, capfd):
    arguments = ["--quick", "--json", "out.json"]
    monkeypatch.chdir(tmp_path)
    if FULL_SWEEP:
        subprocess.run([sys.executable, "-m", "fastev", "bench", *arguments], check=True)
    else:  # Importing torch in five new processes would take most of the time.
        monkeypatch.setattr(fresh, "_in_a_new_process", lambda work, *given: work(*given))
        bench(arguments)
    assert "until closed" in capfd.readouterr().out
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


def test_the_gpu_script_runs_shrunk_on_a_cpu_without_crc32c(tmp_path):
    code = """
        import importlib.machinery, runpy, sys

        class Bare(importlib.machinery.PathFinder):
            @classmethod
            def find_spec(cls, name, path=None, target=None):
                if name == "crc32c":
                    path = [one for one in sys.path if "site-packages" not in one]
                return super().find_spec(name, path, target)

        sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = Bare
        runpy.run_module("benchmarks.gpu", run_name="__main__")
    """
    python(code, "--shrunk", "--json", tmp_path / "gpu.json", cwd=ROOT)
    report = json.loads((tmp_path / "gpu.json").read_text())
    assert "stand-in" in report.pop("crc32c")
    assert [part["outcome"] for part in report.values()] == ["finished"] * 6
    assert list(report)[-1] == "tests"
    for mode in ("eager", "compiled"):
        assert {"usual", "sampled", "logged"} <= set(report[f"default watch, {mode}"]["tiny"])
    for kernel in ("torch's operations", "fused kernel"):
        assert report[kernel]["bfloat16"]["share of the copy's bandwidth"] > 0
        assert report[kernel]["a logged step"]["on the host"] > 0
        assert report[kernel]["10 scalars"]["until_closed"]["speedup"] > 0


def test_a_part_of_the_gpu_script_that_hangs_or_crashes_loses_no_figure(tmp_path):
    code = """
        import json, math, os, pathlib, sys, time
        from benchmarks.gpu import run_parts
        path = pathlib.Path(sys.argv[1])

        def part(then):
            yield "figure", 1
            then()

        def look():
            yield "saved", json.loads(path.read_text())

        hangs, crashes = (lambda: part(lambda: time.sleep(600))), lambda: part(lambda: os._exit(3))
        parts = {"hangs": (2, hangs), "crashes": (60, crashes), "next": (60, look)}
        assert not run_parts(parts, {}, path, math.inf)
    """
    python(code, tmp_path / "gpu.json", cwd=ROOT)
    assert json.loads((tmp_path / "gpu.json").read_text())["next"]["saved"] == {
        "hangs": {"figure": 1, "outcome": "stopped after 2 s"},
        "crashes": {"figure": 1, "outcome": "failed with status 3"},
    }


@pytest.mark.parametrize("compiler", [True, False])
def test_the_stand_in_for_crc32c_gives_its_checksums(compiler, monkeypatch):
    if not compiler:
        monkeypatch.setenv("PATH", "")
    stand_in = runpy.run_path(ROOT / "benchmarks/bare/crc32c.py")["crc32c"]
    data = np.random.default_rng(0).bytes(3000)
    assert stand_in(memoryview(data)[7:], stand_in(data[:7])) == crc32c.crc32c(data)
