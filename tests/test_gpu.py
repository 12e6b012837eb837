"""The device path on a real CUDA device: `pytest -m gpu`."""

import contextlib
import time

import numpy as np
import pytest
import torch
from torch import nn

import fastev
from fastev import Histogram, SummaryWriter
from fastev.kernels import device
from tests.hooks.models import assert_holds, batch, logged, mlp, steps
from tests.kernels.oracle import EDGES, assert_exact
from tests.kernels.test_exactness import KINDS, sample
from tests.readers import scalars

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@pytest.fixture(autouse=True)
def first_use(monkeypatch):
    monkeypatch.delenv("FASTEV_KERNEL", raising=False)
    assert device.usable(torch.empty(0, device="cuda").device)


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def keep_busy(seconds):
    """Queue work that takes the current stream about this long, and an event behind it."""
    torch.cuda._sleep(int(seconds * 2e9))
    return torch.cuda.current_stream().record_event()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_exact(kind, dtype):
    for size in (1, 500, 70_001, 9_000_011):
        values = sample(kind, size, dtype)
        tensor = torch.from_numpy(values).cuda()
        assert_exact(Histogram.of(tensor), values)
        assert_exact(Histogram.of(tensor, 30), values, 30)


def test_every_bfloat16_and_the_floats_beside_each_edge():
    patterns = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16)
    assert_exact(Histogram.of(patterns.cuda()), patterns.float().numpy())
    at = EDGES.astype(np.float32)
    for values in (at, np.nextafter(at, np.float32(0)), np.nextafter(at, 2 * at)):
        assert_exact(Histogram.of(torch.from_numpy(values).cuda()), values)


def test_no_add_method_waits(tmp_path):
    tensor = torch.randn(3000, 3000, device="cuda")
    before = tensor.cpu()

    def log(step):
        writer.add_histogram("default", tensor, step)
        writer.add_histogram("even", tensor.t(), step, bins=30)
        writer.add_histogram("edges", tensor, step, bins=[0, 1, 2])
        writer.add_histograms({"half": tensor.half(), "row": tensor[0]}, step)
        writer.add_scalar("max", tensor.max(), step)
        writer.add_metrics({"min": tensor.min()}, step)

    with SummaryWriter(tmp_path) as writer:
        log(0)  # CUDA waits when it loads a kernel or pins fresh memory.
        writer.flush()
        log(1)
        writer.flush()
        busy = keep_busy(2)
        with no_waiting():
            log(2)
        assert not busy.query()
        tensor.zero_()
    assert_holds(logged(tmp_path)["default", 2], before)
    assert scalars(tmp_path)["max"] == [(step, before.max().item()) for step in range(3)]


def test_watch_does_not_wait(tmp_path, recwarn):
    model, x = mlp().cuda(), batch().cuda()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cuda", init_scale=128)
    model(x).sum().backward()
    grad, relu = model[0].weight.grad.cpu(), model[:2](x).cpu()
    scaler.scale(x)
    with (
        SummaryWriter(tmp_path) as writer,
        fastev.watch(model, writer, optimizer=optimizer, every=1, updates=True),
        no_waiting(),
    ):
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(model(x).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert not [one for one in recwarn if "fastev" in str(one.message)]
    assert set(map(tuple, steps(tmp_path).values())) == {(0, 1, 2)}
    assert_holds(logged(tmp_path)["grads/0.weight", 0], grad)
    assert_holds(logged(tmp_path)["activations/1", 0], relu)


def test_a_side_stream(tmp_path):
    with SummaryWriter(tmp_path) as writer, torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(1000, device="cuda")
        keep_busy(0.2)
        writer.add_histogram("h", tensor.add_(3))
    assert_holds(logged(tmp_path)["h", 0], torch.full((1000,), 3.0))


def test_the_background_does_not_invalidate_a_capture(tmp_path):
    tensor = torch.ones(1000, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with SummaryWriter(tmp_path) as writer:
        for step in range(50):
            writer.add_histogram("h", tensor, step)
        with torch.cuda.graph(graph):
            doubled = tensor * 2
            with pytest.warns(UserWarning, match="CUDA graph"):
                writer.add_histogram("inside", doubled)
            time.sleep(0.5)  # The background reads and releases its results meanwhile.
        graph.replay()
    assert doubled.sum().item() == 2000
    assert steps(tmp_path) == {"h": list(range(50))}


def test_scratch_is_bounded():
    tensor = torch.randn(1 << 28, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert Histogram.of(tensor).num == tensor.numel()
    assert torch.cuda.max_memory_allocated() - before < 128 << 20


def test_deterministic_algorithms():
    tensor = nn.functional.relu(torch.randn(100_000))
    torch.use_deterministic_algorithms(True)
    try:
        assert_exact(Histogram.of(tensor.cuda()), tensor.numpy())
    finally:
        torch.use_deterministic_algorithms(False)
