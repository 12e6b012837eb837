"""The device path without a device: on CPU tensors, and on fake CUDA tensors that hold no data."""

import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import fastev
from fastev import Histogram, SummaryWriter
from fastev.kernels import checks, cuda, torch_kernel, triton_kernel
from tests.kernels.oracle import assert_exact
from tests.readers import histograms, scalars, values
from tests.watching.models import assert_holds, logged

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]
DTYPES += [torch.int64, torch.int16, torch.uint8, torch.uint32, torch.bool]


@pytest.fixture(autouse=True)
def torch_kernel_forced(monkeypatch):
    monkeypatch.setenv("FASTEV_KERNEL", "torch")
    assert checks.usable(torch.device("cpu"))


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


class Operations(TorchDispatchMode):
    """Lists the operations that compute, with the size of the largest result."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view and isinstance(result, torch.Tensor):
            self.names.append(str(function))
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("bins", ["tensorflow", 7, [-1, 0, 2.5]])
def test_a_batch_of_every_dtype_and_size(tmp_path, bins, monkeypatch):
    sizes = [1, 63, 1024, 1025, 70_000, 70_001]
    tensors = {f"{t} {n}": (30 * normal(n).abs()).to(t) for t in DTYPES for n in sizes}
    tensors["sparse"] = (normal(9, 9).relu() * 3).to_sparse()
    for kernel in ("torch", "numpy"):
        monkeypatch.setenv("FASTEV_KERNEL", kernel)
        with SummaryWriter(tmp_path / kernel) as writer:
            writer.add_histograms(tensors, 3, bins)
    found, wanted = logged(tmp_path / "torch"), logged(tmp_path / "numpy")
    for tag, tensor in tensors.items():
        assert found[tag, 3].bucket == wanted[tag, 3].bucket
        assert found[tag, 3].bucket_limit == wanted[tag, 3].bucket_limit
        if bins == "tensorflow":
            assert_holds(found[tag, 3], tensor)


LAYOUTS = {
    "flat": lambda x: x.view(-1)[1:],
    "permuted": lambda x: x.permute(2, 0, 1),
    "strided": lambda x: x[:, ::2, 1:],
    "long strided rows": lambda x: x.view(2, -1)[:, 1::2],
    "broadcast": lambda x: x[0].expand(9, -1, -1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("bins", [None, 10])
def test_a_large_tensor_is_counted_in_bounded_scratch(layout, bins, monkeypatch):
    monkeypatch.setattr(torch_kernel, "CHUNK", 1 << 16)
    whole = normal(6, 301, 199)
    whole[0, 0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    tensor = LAYOUTS[layout](whole)
    with Operations() as seen:
        histogram = Histogram.of(tensor, bins or "tensorflow")
    assert_exact(histogram, tensor.numpy(), bins)
    assert seen.largest == 1 << 16 < tensor.numel()


@pytest.mark.parametrize("bins", [None, 5])
@pytest.mark.parametrize("offset", [0, 4, -9])
def test_implicit_zeros(bins, offset):
    dense = (normal(20, 20) + offset) * (normal(20, 21)[:, 1:] > 0)
    assert_exact(Histogram.of(dense.to_sparse(), bins or "tensorflow"), dense.numpy(), bins)


def test_autocast_changes_nothing(tmp_path, recwarn):
    tensor = normal(500).half()
    with SummaryWriter(tmp_path) as writer, torch.autocast("cpu", torch.bfloat16):
        writer.add_histogram("h", tensor)
        writer.add_scalar("s", tensor[0])
    assert_holds(logged(tmp_path)["h", 0], tensor)
    assert scalars(tmp_path) == {"s": [(0, tensor[0].item())]}
    assert not recwarn


def test_small_tensors_share_their_operations(tmp_path):
    def operations(count):
        tensors = {str(i): normal(100 + i) for i in range(count)}
        numbers = {f"n{i}": normal(1) for i in range(count)}
        with SummaryWriter(tmp_path) as writer, Operations() as seen:
            writer.add_histograms(tensors)
            writer.add_metrics(numbers)
        return seen.names

    assert operations(2) == operations(200)


def test_values_are_those_at_the_call_and_keep_their_order(tmp_path):
    tensor = torch.zeros(1, dtype=torch.float64)
    with SummaryWriter(tmp_path) as writer:
        for step in range(6):
            writer.add_scalar("a", tensor if step % 2 else float(step), step)
            writer.add_scalar("new", tensor, step, new_style=True)
            writer.add_metrics({"half": tensor.half(), "long": tensor.long() + 4097}, step)
            writer.add_histogram("h", tensor, step)
            tensor += 1
        writer.add_scalar("huge", tensor * 1e300)
        writer.add_scalars("group", {"key": tensor}, 1)
        with pytest.raises(ValueError, match="'many'"):
            writer.add_metrics({"dropped": tensor, "many": torch.ones(2)})
    wanted = [(step, step) for step in range(6)]
    found = scalars(tmp_path)
    assert found.pop("a") == found.pop("half") == wanted
    assert found.pop("long") == [(step, step + 4097) for step in range(6)]
    assert found == {"huge": [(0, np.inf)]}
    assert scalars(tmp_path / "group_key") == {"group": [(1, 6)]}
    assert [(s, v.tensor.float_val[0]) for s, v in values(tmp_path)["new"]] == wanted
    assert [(s, proto.max) for s, proto in histograms(tmp_path)["h"]] == wanted


def test_running_out_of_scratch_skips_only_that_histogram(tmp_path):
    class Cramped(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if not function.is_view and torch.is_tensor(result) and result.numel() > 50_000:
                raise torch.OutOfMemoryError
            return result

    large = normal(60_000)
    with SummaryWriter(tmp_path) as writer, Cramped():
        with pytest.warns(UserWarning, match="'large' is skipped.*no memory"):
            writer.add_histograms({"large": large, "small": normal(10)})
        assert Histogram.of(large).num == 60_000
    assert list(histograms(tmp_path)) == ["small"]


def unsupported(*args, **kwargs):
    raise NotImplementedError("no such operation")


@pytest.mark.parametrize("fault", ["wrong", "unsupported"])
def test_a_device_that_fails_its_check_is_copied_from(tmp_path, monkeypatch, fault):
    wrong = functools.partial(torch.searchsorted, right=True)
    monkeypatch.setattr(torch, "searchsorted", wrong if fault == "wrong" else unsupported)
    monkeypatch.setattr(checks, "_verdicts", {})
    tensor = normal(500).relu()
    with (
        pytest.warns(UserWarning, match="copied to the host") as said,
        SummaryWriter(tmp_path) as w,
    ):
        w.add_histogram("h", tensor, 0)
        w.add_histogram("h", tensor, 1)
    assert len(said) == 1
    assert_holds(logged(tmp_path)["h", 1], tensor)


def test_an_operation_that_fails_later_is_done_on_the_host(monkeypatch):
    monkeypatch.setattr(torch, "searchsorted", unsupported)
    with pytest.warns(UserWarning, match="cannot count torch.float32 on cpu"):
        assert_exact(Histogram.of(normal(500)), normal(500).numpy())


@pytest.fixture
def fake_cuda(monkeypatch):
    """Fake tensors raise for whatever needs their values, and so would wait for a device.

    The copies, which need the CUDA runtime, are replaced by a list of how many values they move.
    """
    monkeypatch.delenv("FASTEV_KERNEL")
    moved = []

    def send(tensor):
        moved.append(tensor.numel())
        return np.append(np.zeros(tensor.numel()), 1), None

    class NoCopies(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if args and getattr(args[0], "is_cuda", False) and isinstance(result, torch.Tensor):
                assert result.is_cuda, function
            return result

    monkeypatch.setattr(cuda, "_send", send)
    monkeypatch.setattr(cuda, "upload", lambda array, where: torch.tensor(array, device=where))
    monkeypatch.setattr(cuda, "is_capturing", lambda where: False)
    monkeypatch.setattr(cuda, "is_plain_stream", lambda where: True)
    gpu = torch.device("cuda", 0)
    monkeypatch.setattr(checks, "_verdicts", {(torch_kernel, gpu): True})
    monkeypatch.setattr(triton_kernel, "takes", lambda *_: pytest.fail("it is not the default"))
    with FakeTensorMode(), NoCopies():
        with pytest.raises(RuntimeError):
            torch.ones(3, device="cuda").sum().item()
        yield moved
    torch_kernel._default_marks.cache_clear()


def test_no_add_method_waits_for_a_device(tmp_path, fake_cuda, recwarn):
    large = torch.empty(3000, 3000, device="cuda")
    with SummaryWriter(tmp_path) as writer:
        writer.add_histogram("default", large)
        writer.add_histogram("even", large.t(), bins=30)
        writer.add_histogram("edges", large.half(), bins=[0, 1, 2])
        writer.add_histograms({str(t): torch.empty(99, dtype=t, device="cuda") for t in DTYPES})
        writer.add_scalar("loss", large.mean())
        writer.add_metrics({"a": large.mean(), "b": large.max()})
    assert len(fake_cuda) == 6
    assert max(fake_cuda) < 20_000
    assert set(scalars(tmp_path)) >= {"loss", "a", "b"}
    assert not [one for one in recwarn if "copied" in str(one.message)]


def test_watch_does_not_wait_for_a_device(tmp_path, fake_cuda, recwarn):
    model = nn.Sequential(*(nn.ReLU() for _ in range(20)))
    model.weight = nn.Parameter(torch.empty(300, 300, device="cuda"), requires_grad=False)
    model.weight.grad = torch.empty(300, 300, device="cuda")
    with SummaryWriter(tmp_path) as writer, fastev.watch(model, writer, checks=False) as watcher:
        model(torch.empty(50, device="cuda"))
        watcher.step()
    assert not [str(w.message) for w in recwarn if "NaN" not in str(w.message)]
    assert len(fake_cuda) == 4  # Activations, weights, gradients and the final weights.
    assert len([tag for tag in values(tmp_path) if not tag.startswith(("health", "custom"))]) == 23


def test_logging_inside_a_graph_capture_is_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(cuda, "is_capturing", lambda where: True)
    with pytest.warns(UserWarning, match="CUDA graph") as said, SummaryWriter(tmp_path) as writer:
        writer.add_histogram("h", normal(3))
        writer.add_scalar("s", normal(1))
    assert len(said) == 2
    assert not values(tmp_path)
