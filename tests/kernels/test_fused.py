"""What is particular to the fused kernel, in Triton's interpreter and on a GPU."""

import numpy as np
import pytest
import torch
from torch import nn

import fastev
from fastev import Histogram, SummaryWriter
from fastev.histogram.edges import DEFAULT
from fastev.kernels import checks, downloads, torch_kernel, triton_kernel, triton_layout
from fastev.kernels.protocol import DeviceValues, Plan
from tests.kernels.oracle import assert_exact
from tests.kernels.test_device import Operations, normal, unsupported
from tests.sweeps import FULL_SWEEP
from tests.watching.models import assert_holds, logged

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture
def fused(where, monkeypatch):
    """The device, on which nothing may fall back to torch's kernel."""
    monkeypatch.setenv("FASTEV_KERNEL", "triton")
    assert triton_kernel in checks.kernels_for(where, "triton")
    monkeypatch.setattr(torch_kernel, "count", lambda *_: pytest.fail("it fell back"))
    return where


def assert_counted(tensor):
    assert_exact(Histogram.of(tensor), tensor.cpu().double().numpy())


@pytest.mark.sweep(1)
@pytest.mark.parametrize("dtype", DTYPES)
def test_views_of_any_length_and_alignment_exclude_their_neighbours(fused, dtype):
    whole = normal(9000).to(fused, dtype)
    for start in range(5):
        for size in (0, 1, 3, 4093, 4096, 4097, 8192):
            assert_counted(whole[start : start + size])


@pytest.mark.sweep(1)
@pytest.mark.parametrize("dtype", DTYPES)
def test_any_order_of_axes(fused, dtype):
    tensor = normal(3, 5, 17, 19).to(fused, dtype)
    assert_counted(tensor.contiguous(memory_format=torch.channels_last))
    assert_counted(tensor[1:].permute(2, 0, 3, 1))
    assert_counted(tensor[2, 4, 16, 18])
    assert_counted(torch.empty(0, 3, device=fused, dtype=dtype))


def test_every_bfloat16(fused):
    assert_counted(torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16).to(fused))


def test_a_tensor_with_more_tiles_than_programs_could_take_singly(fused, monkeypatch):
    monkeypatch.setattr(triton_layout, "MOST_PROGRAMS", 3)
    assert_counted(normal(300_001).to(fused))


@pytest.mark.sweep(1)
@pytest.mark.parametrize("seed", range(3))
def test_a_model_of_mixed_weights_gets_the_buckets_that_numpy_gives(
    fused, tmp_path, seed, monkeypatch
):
    rng, model = np.random.default_rng(seed), nn.ParameterList()
    for _ in range(24 if FULL_SWEEP else 9):
        spread = 10.0 ** rng.integers(-9, 1)
        values = (1 + spread * rng.standard_normal(rng.integers(1, 9000))) * 10 ** rng.normal(0, 1)
        values[rng.random(values.size) < rng.choice([0, 0.01])] = np.inf
        weight = torch.tensor(values * rng.choice([-1, 1])).to(fused, DTYPES[rng.integers(3)])
        model.append(weight)
    for kernel in ("triton", "numpy"):
        monkeypatch.setenv("FASTEV_KERNEL", kernel)
        with (
            SummaryWriter(tmp_path / kernel) as writer,
            fastev.watch(model, writer, every=None, activations=False, checks=False) as watcher,
            watcher.record(0),
        ):
            pass
    found, wanted = logged(tmp_path / "triton"), logged(tmp_path / "numpy")
    assert len(found) == len(model)
    for (tag, step), proto in wanted.items():
        assert found[tag, step].bucket_limit == proto.bucket_limit
        assert found[tag, step].bucket == proto.bucket
        weight = model[int(tag.removeprefix("weights/"))].cpu()
        finite = weight[weight.isfinite()]
        assert sum(proto.bucket) == finite.numel()
        assert found[tag, step].sum == pytest.approx(finite.double().sum().item())


def test_equal_tensors_give_equal_rows_in_any_company(fused):
    tensor = (normal(200_000 if FULL_SWEEP else 70_002) ** 3).to(fused)
    alone, _ = triton_kernel.count([DeviceValues(tensor)], Plan(DEFAULT))
    company = [DeviceValues(one) for one in (tensor[:70_001], tensor.clone(), tensor.half())]
    assert torch.equal(triton_kernel.count(company, Plan(DEFAULT))[0][1], alone[0])


@pytest.mark.sweep(3)
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("count", [1, 60 if FULL_SWEEP else 14])
def test_a_call_takes_a_few_operations_and_no_copy(fused, count, deterministic, monkeypatch):
    tensors = [
        normal((9000 if FULL_SWEEP else 4000) + i).to(fused, DTYPES[i % 3]) for i in range(count)
    ]
    loaded, launches = triton_kernel._loaded(fused), []

    def launch(name, *arguments):
        launches.append(name)
        with torch.utils._python_dispatch._disable_current_modes():  # The interpreter's own.
            loaded.launch(name, *arguments)

    monkeypatch.setattr(triton_kernel, "_loaded", lambda _: loaded._replace(launch=launch))
    torch.use_deterministic_algorithms(deterministic)
    try:
        with Operations() as seen:
            found, _ = triton_kernel.count([*map(DeviceValues, tensors)], Plan(DEFAULT, zoom=True))
            downloads.Download(found)
    finally:
        torch.use_deterministic_algorithms(False)
    assert launches == ["count", "finish", "zoom"]
    assert len(seen.names) + len(launches) <= 16
    assert seen.largest < 1700 * count


class Wrapped(torch.Tensor):
    pass


UNCOVERED = {
    "float64": lambda x: x.double(),
    "integers": lambda x: (9 * x).long(),
    "gaps": lambda x: x[:, ::2],
    "broadcast": lambda x: x[0].expand(7, -1),
    "sparse": lambda x: x.relu().to_sparse(),
    "subclass": lambda x: x.as_subclass(Wrapped),
}


@pytest.mark.parametrize("kind", UNCOVERED)
def test_what_it_does_not_cover_is_counted_beside_what_it_does(where, kind, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTEV_KERNEL", "triton")
    plain = normal(30, 40).to(where)
    other = UNCOVERED[kind](plain)
    with SummaryWriter(tmp_path) as writer:
        writer.add_histograms({"before": plain, "other": other, "after": -plain})
    for tag, tensor in {"before": plain, "other": other, "after": -plain}.items():
        assert_holds(logged(tmp_path)[tag, 0], tensor.cpu())


def test_a_tensor_without_memory_of_its_own_is_never_read_by_address(where):
    def takes(tensor):
        verdicts.append(triton_kernel.takes(DeviceValues(tensor[1:]), Plan(DEFAULT)))
        return tensor.sum()

    verdicts, tensor = [], normal(4, 9).to(where)
    takes(tensor)
    for transform in (torch.func.functionalize, torch.vmap, torch.func.grad):
        transform(takes)(tensor)
    view = tensor[1:]
    tensor.untyped_storage().resize_(0)  # As FSDP frees a parameter.
    verdicts.append(triton_kernel.takes(DeviceValues(view), Plan(DEFAULT)))
    assert verdicts == [True, False, False, False, False]


@pytest.mark.parametrize("fault", ["wrong", "broken"])
def test_if_it_fails_its_check_torchs_kernel_counts(where, fault, monkeypatch):
    monkeypatch.setenv("FASTEV_KERNEL", "triton")
    monkeypatch.setattr(checks, "_verdicts", {})
    table_of = triton_layout.table_of
    short = lambda entries: table_of(entries) - [0, 0, 1, 0]  # noqa: E731
    monkeypatch.setattr(triton_layout, "table_of", short if fault == "wrong" else unsupported)
    with pytest.warns(UserWarning, match="cannot use the fused kernel") as said:
        for _ in range(2):
            assert_counted(normal(500).to(where))
    assert len(said) == 1


@pytest.mark.parametrize("launch_name", ["count", "zoom"])
def test_no_counter_is_out_of_range_whatever_memory_holds(launch_name, monkeypatch):
    """Just before the launch, another stream overwrites the weight, or the kernel's own table."""
    from triton.runtime.interpreter import InterpreterBuilder

    weight, loaded = 1 + normal(5000) / 100, triton_kernel._loaded(torch.device("cpu"))
    noise = torch.from_numpy(np.random.default_rng(0).integers(-(2**31), 2**31, 8192, np.int32))
    histogram, ranges = InterpreterBuilder.create_histogram, []

    def increment(builder, slots, size, *rest):
        ranges.append((slots.data.min(), slots.data.max(), size))
        return histogram(builder, slots, size, *rest)

    def launch(name, programs, arguments):
        if name == launch_name == "zoom":
            weight.view(torch.int32).copy_(noise[:5000])
        elif name == launch_name:
            arguments = [*arguments[:2], noise, *arguments[3:]]
        loaded.launch(name, programs, arguments)

    monkeypatch.setattr(InterpreterBuilder, "create_histogram", increment)
    monkeypatch.setattr(triton_kernel, "_loaded", lambda _: loaded._replace(launch=launch))
    triton_kernel.count([DeviceValues(weight)], Plan(DEFAULT, zoom=True))
    assert len(ranges) == 4
    assert all(0 <= least <= most < size for least, most, size in ranges)
