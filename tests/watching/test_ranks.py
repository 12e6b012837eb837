"""Two real processes over gloo, on loopback. What they run is in `two_ranks`."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.readers import ROOT, event_files, scalars, values
from tests.watching import two_ranks
from tests.watching.models import assert_holds, batch, logged, mlp, norm
from tests.watching.two_ranks import uneven


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", "tests.watching.two_ranks"]
    processes = [subprocess.Popen([*command, r, directory], cwd=ROOT, env=env) for r in "01"]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    results = [torch.load(directory / f"{rank}.pt") for rank in "01"]

    def of(name, rank=0, warns=False):
        if name not in results[rank] and hasattr(two_ranks, name):
            pytest.skip("this torch cannot run it on CPUs")
        run = directory / name / str(rank)
        result, warnings = results[rank][name]
        assert warns or not warnings
        found = {tag: proto for (tag, _), proto in logged(run).items()}
        return SimpleNamespace(run=run, result=result, warnings=warnings, found=found)

    return of


def assert_whole(got):
    assert len(got.result) >= 12
    for tag, tensor in got.result.items():
        same_sign = bool((tensor > 0).all() or (tensor < 0).all())
        assert_holds(got.found[tag], tensor, fine=tag.startswith("weights") and same_sign)


@pytest.mark.parametrize(
    "name",
    [
        "ddp",
        "fsdp",
        "fsdp_with_the_torch_kernel",
        "hybrid_sharding",
        "a_group_without_a_cpu_backend",
        "members_of_unequal_numbers_of_groups",
    ],
)
def test_rank_0_writes_whole_tensors_and_all_activations(outcome, name):
    got = outcome(name)
    assert_whole(got)
    assert_holds(got.found["activations/2"], *(uneven()[:3](batch(rank)) for rank in (0, 1)))
    assert len(got.found["weights/1.weight"].bucket) > 60
    grads = [tensor for tag, tensor in got.result.items() if tag.startswith("grads")]
    assert scalars(got.run)["health/grad_norm"] == [(0, pytest.approx(norm(grads), 1e-5))]
    assert not event_files(outcome(name, 1).run)


def test_updates_of_shards(outcome):
    got = outcome("fsdp")
    wanted = (
        0.1 * got.result["grads/3.weight"].norm() / got.result["weights/3.weight"].norm()
    ).item()
    assert got.found["updates/3.weight"].num == 600
    assert scalars(got.run)["health/update_ratio/3.weight"] == [(0, pytest.approx(wanted, 1e-4))]


@pytest.mark.parametrize("name", ["ddp_on_rank_0_alone", "ddp_without_a_writer_off_rank_0"])
def test_without_dtensors_a_rank_logs_its_own_view(outcome, name):
    got = outcome(name)
    assert_whole(got)
    assert_holds(got.found["activations/2"], uneven()[:3](batch(0)))
    assert not event_files(outcome(name, 1).run)


@pytest.mark.parametrize("rank", [0, 1])
def test_distributed_false_and_add_histogram_never_communicate(outcome, rank):
    got = outcome("fsdp_kept_local", rank, warns=True)
    assert got.result == []
    shard = uneven()[3].weight.chunk(2)[rank]
    assert_holds(got.found["weights/3.weight"], shard)
    assert_holds(got.found["plain"], shard)
    assert len([text for text in got.warnings if "fastev.watch merges" in text]) == 1


def test_tensor_parallel_shards_merge_and_copies_count_once(outcome):
    got = outcome("tensor_parallel")
    assert_whole(got)
    for name, depth in (("1", 2), ("3", 4)):
        wanted, proto = mlp()[:depth](batch()), got.found[f"activations/{name}"]
        assert proto.num == sum(proto.bucket) == wanted.numel()
        assert proto.sum == pytest.approx(wanted.sum().item(), 1e-4)


def test_each_placement(outcome):
    got = outcome("placements", warns=True)
    [warning], found = got.warnings, got.found
    assert "leaves out health/grad_norm_unclipped" in warning
    assert_holds(found["activations/0"], batch().relu())
    assert_holds(found["activations/1"], batch().tanh())
    for name in "ab":
        assert_holds(found[f"weights/{name}"], batch())
        assert_holds(found[f"grads/{name}"], batch(0) + batch(1))


def test_a_layer_that_ran_on_one_rank(outcome):
    found = outcome("layers_on_one_rank").found
    assert list(found) == ["activations/0", "activations/1", "activations/2"]
    assert_holds(found["activations/0"], batch(0).relu(), batch(1).relu())
    assert_holds(found["activations/1"], batch(0).tanh(), batch(1).tanh())
    assert_holds(found["activations/2"], *[batch(0).sigmoid(), batch(1).sigmoid()] * 2)


def test_collectives_do_not_grow_with_depth_and_unlogged_steps_have_none(outcome):
    shallow, shallow_unlogged, deep, deep_unlogged = outcome("collectives_by_depth").result
    assert shallow == deep
    assert len(deep) == 4
    assert shallow_unlogged == deep_unlogged == []


def test_neither_an_exception_nor_close_communicates(outcome):
    assert [outcome("failure_on_one_rank", rank).result for rank in (0, 1)] == [[], []]


def test_a_missing_rank_raises_and_a_later_call_works(outcome):
    got = outcome("missing_rank")
    assert "every rank must call fastev.watch" in got.result
    assert "[1]" in got.result
    assert got.found["activations/1"].num == 80


def test_a_scalar_with_a_pending_reduction(outcome):
    got = outcome("the_norm_of_shards", warns=True)
    [warning] = got.warnings
    assert "full_tensor()" in warning
    assert scalars(got.run)["whole"] == [(0, 5)]


def test_two_ranks_that_watch_into_one_run(outcome):
    heard = (outcome("both_ranks_in_one_run", rank, warns=True).warnings for rank in (0, 1))
    [warning] = [text for warnings in heard for text in warnings]
    assert "distributed=True" in warning


def test_fsdp1_is_refused_by_name(outcome):
    assert "FullyShardedDataParallel (FSDP1)" in outcome("fsdp1").result


def test_a_rank_warns_with_its_number_and_the_run_gets_its_finding(outcome):
    first, second = (outcome("nan_on_rank_1", rank, warns=True) for rank in (0, 1))
    [warning] = second.warnings
    assert "step 5: rank 1: NaN first appeared in the output of blocks.2" in warning
    assert (5, "blocks.2") in first.result
    stored = values(first.run)["health/findings/text_summary"]
    assert any(b"rank 1: NaN first appeared" in one.tensor.string_val[0] for _, one in stored)


def test_the_unclipped_norm_of_a_sharded_model_is_that_of_the_whole(outcome):
    got = outcome("sharded_and_clipped")
    wanted = [(step, pytest.approx(one, 1e-5)) for step, one in enumerate(got.result)]
    assert scalars(got.run)["health/grad_norm_unclipped"] == wanted
