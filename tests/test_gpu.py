"""The device path as a user meets it, with each kernel: `pytest -m gpu`.

Tests that take `where` also run on the CPU, without what only CUDA can check.
"""

import contextlib
import threading
import time

import numpy as np
import pytest
import torch

import fastev
from fastev import Histogram, SummaryWriter
from fastev.kernels import checks
from tests import readers
from tests.kernels.oracle import assert_exact
from tests.kernels.test_downloads import SKIPPED
from tests.kernels.test_exactness import KINDS, sample
from tests.readers import scalars
from tests.watching.models import assert_holds, batch, logged, mlp, steps

gpu = pytest.mark.gpu
AS_A_USER = {"TRITON_INTERPRET": "0", "FASTEV_KERNEL": ""}


@pytest.fixture(params=["triton", "torch"])
def kernel(request, monkeypatch):
    monkeypatch.setenv("FASTEV_KERNEL", request.param)
    where = request.getfixturevalue("where") if "where" in request.fixturenames else "cuda:0"
    assert request.param in checks.kernels_for(torch.device(where), request.param)[0].__name__
    return request.param


@contextlib.contextmanager
def no_waiting(where):
    """On a GPU, the block runs behind two seconds of work, and must end before that does."""
    if where.type != "cuda":
        yield
        return
    busy = keep_busy(2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not busy.query()


@pytest.fixture(params=[False, True], ids=["default", "deterministic"])
def either_mode(request):
    torch.use_deterministic_algorithms(request.param)
    yield
    torch.use_deterministic_algorithms(False)


def keep_busy(seconds):
    """Queue work that takes the current stream about this long, and an event behind it."""
    torch.cuda._sleep(int(seconds * 2e9))
    return torch.cuda.current_stream().record_event()


@pytest.mark.sweep(2, triton=1)
@pytest.mark.parametrize("kind", KINDS)
def test_a_tensor_of_several_chunks(where, kernel, kind):
    values = sample(kind, 9_000_011 if where.type == "cuda" else 70_001, np.float32)
    tensor = torch.from_numpy(values).to(where)
    assert_exact(Histogram.of(tensor), values)
    assert_exact(Histogram.of(tensor, 30), values, 30)


@pytest.mark.sweep(2, triton=1)
def test_no_add_method_waits(tmp_path, where, kernel, either_mode):
    tensor = torch.randn((3000, 3000) if where.type == "cuda" else (30, 30), device=where)
    before = tensor.cpu().clone()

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
        with no_waiting(where):
            log(2)
        tensor.zero_()
    assert_holds(logged(tmp_path)["default", 2], before)
    assert scalars(tmp_path)["max"] == [(step, before.max().item()) for step in range(3)]


def test_watch_does_not_wait(tmp_path, where, kernel):
    model, x = mlp().to(where), batch().to(where)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(where.type, init_scale=128)
    model(x).sum().backward()
    grad, relu = model[0].weight.grad.cpu().clone(), model[:2](x).cpu()

    def step():
        optimizer.zero_grad()
        scaler.scale(model(x).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    with (
        SummaryWriter(tmp_path) as writer,
        fastev.watch(model, writer, optimizer=optimizer, every=1, updates=True),
    ):
        step()
        writer.flush()
        with no_waiting(where):
            step()
    for tag, found in steps(tmp_path).items():
        assert found == [0, 1] + [2] * tag.startswith("weights/")  # Closing logs those once more.
    assert_holds(logged(tmp_path)["grads/0.weight", 0], grad)
    assert_holds(logged(tmp_path)["activations/1", 0], relu)


@gpu
def test_a_side_stream(tmp_path, kernel):
    with SummaryWriter(tmp_path) as writer, torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(1000, device="cuda")
        keep_busy(0.2)
        writer.add_histogram("h", tensor.add_(3))
    assert_holds(logged(tmp_path)["h", 0], torch.full((1000,), 3.0))


@gpu
def test_the_background_does_not_invalidate_a_capture(tmp_path, kernel):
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


@gpu
def test_a_thread_that_has_not_used_cuda(kernel):
    tensor, found = torch.full((1000,), 3.0, device="cuda"), []
    thread = threading.Thread(target=lambda: found.append(Histogram.of(tensor)))
    thread.start()
    thread.join()
    assert_exact(found[0], np.full(1000, 3.0))


@gpu
@pytest.mark.parametrize("bins", ["tensorflow", 30])
def test_scratch_is_bounded(kernel, either_mode, bins):
    tensor = torch.randn(1 << 28, device="cuda", dtype=torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert Histogram.of(tensor, bins).counts.sum() == tensor.numel()
    most = 1 << 20 if (kernel, bins) == ("triton", "tensorflow") else 128 << 20
    assert torch.cuda.max_memory_allocated() - before < most


@pytest.mark.sweep(2, triton=1)
def test_deterministic_algorithms(where, kernel, either_mode):
    values = sample("half zeros", 100_000, np.float32)
    tensor = torch.from_numpy(values).to(where)
    assert_exact(Histogram.of(tensor), values)
    assert_exact(Histogram.of(tensor, 30), values, 30)


@gpu
def test_counts_past_32_bits(kernel):
    size = (1 << 32) + 12_345
    if torch.cuda.mem_get_info()[0] < 3 * size:
        pytest.skip("needs 12 GiB of free GPU memory")
    tensor = torch.full((size,), 2.0, dtype=torch.bfloat16, device="cuda")
    tensor[-3:] = torch.tensor([-5.0, 0.0, torch.nan])
    found = Histogram.of(tensor)
    assert found.counts[found.counts > 0].tolist() == [1, 1, size - 3]
    assert (found.num, found.min, found.max, found.zeros, found.nans) == (size - 1, -5, 2, 1, 1)
    assert found.sum == 2 * (size - 3) - 5


@gpu
def test_the_device_sees_at_most_16_operations_for_any_number_of_tensors(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTEV_KERNEL", "triton")
    dtypes = [torch.float32, torch.bfloat16, torch.float16]
    tensors = {str(i): torch.randn(99 * i + 1).to("cuda", dtypes[i % 3]) for i in range(2000)}
    with SummaryWriter(tmp_path) as writer:
        writer.add_histograms(tensors, 0)
        writer.flush()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            writer.add_histograms(tensors, 1)
            torch.cuda.synchronize()
    names = [one.name for one in profile.events() if one.device_type.name == "CUDA"]
    assert "count" in names
    assert len(names) <= 16


@gpu
def test_the_fused_kernel_runs_only_if_it_is_asked_for(tmp_path):
    code = """
        import os, sys, torch, fastev
        from fastev.kernels import triton_kernel
        tensor = torch.arange(1000.0, device="cuda")
        with fastev.SummaryWriter(sys.argv[1]) as writer:
            writer.add_histogram("h", tensor, 0)
            assert not triton_kernel._loaded.cache_info().currsize
            os.environ["FASTEV_KERNEL"] = "triton"
            writer.add_histogram("h", tensor, 1)
            assert triton_kernel._loaded.cache_info().currsize
        assert "triton" not in sys.modules
    """
    assert "fastev" not in readers.python(code, tmp_path, env=AS_A_USER, timeout=90).stderr
    for proto in logged(tmp_path).values():
        assert_holds(proto, torch.arange(1000.0))


@gpu
def test_a_data_loader_forks_while_results_are_on_their_way(tmp_path):
    code = """
        import gc, sys, torch, fastev
        tensor = torch.ones(1000, device="cuda")
        with fastev.SummaryWriter(sys.argv[1]) as writer:
            for step in range(2):
                torch.cuda._sleep(step * 2_000_000_000)
                writer.add_histogram("h", tensor, step)
                writer.add_scalar("s", tensor[0], step)
            collect = lambda _: gc.collect()
            loader = torch.utils.data.DataLoader(
                range(4), num_workers=2, worker_init_fn=collect, multiprocessing_context="fork"
            )
            assert torch.cat(list(loader)).tolist() == [0, 1, 2, 3]
    """
    assert "fastev" not in readers.python(code, tmp_path, env=AS_A_USER).stderr
    assert steps(tmp_path) == {"h": [0, 1]}
    assert scalars(tmp_path) == {"s": [(0, 1), (1, 1)]}


@gpu
def test_ranks_merge_through_nccl(tmp_path):
    code = """
        import sys, torch, fastev
        import torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        from tests.watching.models import batch, mlp, sgd
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        model = fully_shard(mlp().append(torch.nn.LayerNorm(2)).cuda())
        optimizer = sgd(model)
        with fastev.SummaryWriter(sys.argv[1]) as writer:
            with fastev.watch(model, writer, optimizer=optimizer, every=1):
                for _ in range(2):
                    model(batch().cuda())[:, 0].sum().backward()
                    optimizer.step()
        dist.destroy_process_group()
    """
    env = {**AS_A_USER, "FASTEV_KERNEL": "triton", "GLOO_SOCKET_IFNAME": "lo"}
    env["NCCL_SOCKET_IFNAME"] = "lo"
    assert "fastev:" not in readers.python(code, tmp_path, env=env).stderr
    found = logged(tmp_path)
    assert_holds(found["weights/0.weight", 0], mlp()[0].weight)
    assert_holds(found["weights/5.weight", 0], torch.ones(2))
    assert found["activations/1", 1].num == 40


@gpu
def test_a_device_side_assertion_loses_only_what_came_after_it(tmp_path):
    code = """
        import sys, torch, fastev
        tensor, wrong = torch.ones(1000, device="cuda"), torch.tensor([5000], device="cuda")
        with fastev.SummaryWriter(sys.argv[1]) as writer:
            for step in range(3):
                if step == 2:
                    writer.flush()
                    torch.cuda._sleep(2_000_000_000)
                    tensor[wrong]
                writer.add_histogram("h", tensor, step)
                writer.add_scalar("s", tensor[0], step)
                writer.add_scalar("host", 1.0, step)
    """
    said = readers.python(code, tmp_path, env={**AS_A_USER, "FASTEV_KERNEL": "triton"}).stderr
    assert SKIPPED.format("cuda:0") in said
    assert steps(tmp_path) == {"h": [0, 1]}
    assert scalars(tmp_path) == {"s": [(0, 1), (1, 1)], "host": [(0, 1), (1, 1), (2, 1)]}


@gpu
def test_a_model_that_replays_cuda_graphs(tmp_path, kernel):
    model, x = mlp().cuda(), batch().cuda()
    optimizer, grads = torch.optim.SGD(model.parameters(), 0.1), []
    compiled = torch.compile(model, backend="cudagraphs")
    with (
        SummaryWriter(tmp_path) as writer,
        fastev.watch(compiled, writer, optimizer=optimizer, every=1, activations=False),
    ):
        for _ in range(5):
            optimizer.zero_grad()
            compiled(x).square().sum().backward()
            grads.append(model[0].weight.grad.clone())
            optimizer.step()
    for step, grad in enumerate(grads):
        assert_holds(logged(tmp_path)["grads/0.weight", step], grad.cpu())
