"""No numeric mode of the calling thread changes a result, and the thread keeps its mode."""

import contextlib
import ctypes
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch

from fastev import Histogram, SummaryWriter
from fastev.kernels import checks
from tests import readers
from tests.kernels.oracle import EDGES, assert_exact, expected_buckets

UPWARD = {"x86_64": 0x800, "aarch64": 0x400000, "arm64": 0x400000}[platform.machine()]
LEAST_32 = np.float32(1e-45)

CASES = [
    (np.array([-2.0, -1, 0, 0, 0]), 2),
    (np.linspace(-1, 0, 10_000), 10),
    (np.linspace(-1, 0, 10_000, dtype=np.float32), 10),
    (np.linspace(0.1, 0.7, 61), 60),
    (np.array([-2, -1, 1], np.float32), [-3, 0, 3]),
    (np.array([-2, 0, 0], np.float32), [-3, 0]),
    (np.array([-1.0, 0, 0, 0.5]), "sturges"),
    (np.array([-LEAST_32, 0, LEAST_32, 0]), None),
    (np.tile([-LEAST_32, np.float32(0), LEAST_32], 3000), None),
    (np.array([-5e-324, 0, 1e-310]), None),
    (np.array([-6e-8, 0, 6e4], np.float16), None),
    (EDGES.astype(np.float32), None),
]


@contextlib.contextmanager
def flushing():
    assert torch.set_flush_denormal(True)
    try:
        yield
        assert LEAST_32 * np.float32(2) == 0
    finally:
        torch.set_flush_denormal(False)


@contextlib.contextmanager
def rounding_up():
    library = ctypes.CDLL(None)
    assert library.fesetround(UPWARD) == 0
    try:
        yield
        assert library.fegetround() == UPWARD
    finally:
        library.fesetround(0)


@contextlib.contextmanager
def doubles_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.fixture(
    params=[flushing, rounding_up, doubles_by_default, lambda: np.errstate(all="raise")],
    ids=["flushing", "rounding up", "doubles", "numpy raises"],
)
def mode(request):
    torch.ones(1 << 20).sum()  # torch's threads would keep the mode in which they were started.
    return request.param


@pytest.mark.sweep(4, triton=1)
@pytest.mark.usefixtures("kernel")
def test_a_histogram_is_numpys_in_the_default_mode(mode):
    with mode():
        found = [Histogram.of(values, bins or "tensorflow") for values, bins in CASES]
    for histogram, (values, bins) in zip(found, CASES, strict=True):
        assert_exact(histogram, values, bins)


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_a_device_passes_its_first_check_while_numpy_raises(name, monkeypatch):
    monkeypatch.setattr(checks, "_verdicts", {})
    with np.errstate(all="raise"):
        best = checks.kernels_for(torch.device("cpu"), name)[0]
    assert best.__name__.endswith(f"{name}_kernel")


@pytest.mark.parametrize("name", ["numpy", "jit"])
def test_a_tensor_that_is_shared_among_cores(mode, name, monkeypatch):
    monkeypatch.setenv("FASTEV_KERNEL", name)
    values = np.tile([-LEAST_32, np.float32(0), LEAST_32], 400_000)
    with mode():
        found = Histogram.of(values)
    assert_exact(found, values)


@pytest.mark.parametrize("threads", [True, False])
def test_what_is_written(tmp_path, mode, threads, monkeypatch):
    if not threads:
        monkeypatch.setattr("fastev.pipeline.worker.start_thread", lambda *arguments: None)
    with mode(), SummaryWriter(tmp_path) as writer:
        for step, (values, bins) in enumerate(CASES):
            writer.add_histogram("h", values, step, bins or "tensorflow")
        writer.add_scalar("s", 1e-40, 0)
        writer.add_scalar("s", 0.7, 1)
    for (_, proto), (values, bins) in zip(readers.histograms(tmp_path)["h"], CASES, strict=True):
        wide = values.astype(np.float64)
        assert (proto.min, proto.max, sum(proto.bucket)) == (wide.min(), wide.max(), wide.size)
        if values.size != EDGES.size:  # Those go past the last edge.
            edges = np.histogram_bin_edges(wide, bins or EDGES)
            assert readers.occupied(proto) == expected_buckets(wide, edges)
    assert readers.scalars(tmp_path)["s"] == [(0, np.float32(1e-40)), (1, np.float32(0.7))]


def test_a_mode_that_is_set_before_the_import():
    code = f"""
import ctypes, numpy as np
library = ctypes.CDLL(None)
library.fesetround({UPWARD})
from fastev import Histogram
print(Histogram.of([1.0]).edges[1:-1].tobytes().hex())
"""
    assert subprocess.check_output([sys.executable, "-c", code]).decode().strip() == (
        EDGES.tobytes().hex()
    )
