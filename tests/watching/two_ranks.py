"""Run as `python -m tests.watching.two_ranks RANK DIRECTORY`: each scenario, as one of two ranks.

A scenario logs to `DIRECTORY/<name>/<rank>` and returns what `test_ranks` needs besides.
"""

import contextlib
import datetime
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fastev
from fastev.watching.distributed import ranks
from tests.watching.models import TORCH, batch, mlp, sgd
from tests.watching.planted import Residual, adam, fit, loss_of

if TORCH >= (2, 6):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
else:
    from torch.distributed._composable.fsdp import fully_shard
    from torch.distributed._tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def scenario_since(*version):
    """For what an older torch cannot train on CPUs, watched or not."""
    return scenario if version <= TORCH else lambda function: function


def uneven():
    """Three rows split 2 + 1, one row split 1 + 0, and a narrow weight whose halves differ."""
    torch.manual_seed(0)
    layers = [nn.Linear(6, 200), nn.LayerNorm(200), nn.ReLU(), nn.Linear(200, 3), nn.Linear(3, 1)]
    with torch.no_grad():
        layers[1].weight[:100].normal_(0.97, 0.0002)
        layers[1].weight[100:].normal_(1.01, 0.01)
    return nn.Sequential(*layers)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def one_step(model, writer, x, **options):
    """The whole weights and gradients of a watched step."""
    optimizer = sgd(model)
    with fastev.watch(model, writer, optimizer=optimizer, **options):
        model(x).square().sum().backward()
        seen = {
            f"{kind}/{name.removeprefix('module.')}": whole(tensor)
            for name, weight in model.named_parameters()
            for kind, tensor in (("weights", weight), ("grads", weight.grad))
        }
        optimizer.step()
    return seen


@contextlib.contextmanager
def collectives():
    """Gives a list that gains the name of each collective which runs in the block."""
    found = []
    with torch.profiler.profile() as profile:
        yield found
    found += [event.name for event in profile.events() if event.name.startswith("c10d::")]


@scenario
def ddp(rank, writer):
    model = nn.parallel.DistributedDataParallel(uneven())
    return one_step(model, None if rank else writer, batch(rank), distributed=True)


@scenario
def ddp_on_rank_0_alone(rank, writer):
    model = nn.parallel.DistributedDataParallel(uneven())
    if rank == 0:
        return one_step(model, writer, batch(rank))
    return model(batch(rank)).sum().backward()


@scenario
def ddp_without_a_writer_off_rank_0(rank, writer):
    model = nn.parallel.DistributedDataParallel(uneven())
    return one_step(model, None if rank else writer, batch(rank))


def sharded():
    model, mesh = uneven(), init_device_mesh("cpu", (2,))
    for module in (model[0], model[3], model):
        fully_shard(module, mesh=mesh)
    return model


@scenario_since(2, 6)
def fsdp(rank, writer):
    return one_step(sharded(), writer, batch(rank), updates=True)


@scenario_since(2, 6)
def fsdp_with_the_torch_kernel(rank, writer):
    os.environ["FASTEV_KERNEL"] = "torch"
    try:
        return one_step(sharded(), writer, batch(rank))
    finally:
        del os.environ["FASTEV_KERNEL"]


@scenario_since(2, 8)
def hybrid_sharding(rank, writer):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    return one_step(fully_shard(uneven(), mesh=mesh), writer, batch(rank))


@scenario_since(2, 6)
def a_group_without_a_cpu_backend(rank, writer):
    """gloo has one, so this only pretends, to reach the second group that NCCL needs."""
    with mock.patch.object(ranks, "carries", return_value=False):
        return one_step(sharded(), writer, batch(rank), distributed=dist.new_group([0, 1]))


@scenario
def members_of_unequal_numbers_of_groups(rank, writer):
    dist.new_group([0])
    with mock.patch.object(ranks, "carries", return_value=False):
        model = nn.parallel.DistributedDataParallel(uneven())
        return one_step(model, writer, batch(rank), distributed=dist.new_group([0, 1]))


@scenario
def the_norm_of_shards(rank, writer):
    norm = distribute_tensor(
        torch.tensor([3.0, 4.0]), init_device_mesh("cpu", (2,)), [Shard(0)]
    ).norm()
    for step in range(2):
        writer.add_scalar("part", norm, step)
    writer.add_scalar("whole", norm.full_tensor(), 0)


@scenario
def both_ranks_in_one_run(rank, writer):
    with fastev.SummaryWriter(Path(writer.log_dir).parent / "both") as shared:
        one_step(mlp(), shared, batch(rank))


@scenario_since(2, 6)
def fsdp_kept_local(rank, writer):
    model = sharded()
    with collectives() as used, fastev.watch(model, writer, distributed=False) as watcher:
        watcher.step()
        writer.add_histogram("plain", model[3].weight)
        writer.add_histogram("plain", model[3].weight, 1)
    return used


@scenario
def tensor_parallel(rank, writer):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(mlp(), init_device_mesh("cpu", (2,)), plan)
    return one_step(model, writer, batch())


@scenario
def placements(rank, writer):
    mesh = init_device_mesh("cpu", (2,))
    model = nn.Sequential(nn.ReLU(), nn.Tanh())
    for name in "ab":
        model.register_parameter(
            name, nn.Parameter(distribute_tensor(batch(), mesh, [Replicate()]))
        )
        getattr(model, name).grad = DTensor.from_local(batch(rank), mesh, [Partial()])
    with fastev.watch(model, writer) as watcher:
        model[0](distribute_tensor(batch(), mesh, [Shard(0)]))
        model[1](distribute_tensor(batch(), mesh, [Replicate()]))
        watcher.step()


@scenario
def layers_on_one_rank(rank, writer):
    model = nn.ModuleList([nn.ReLU(), nn.Tanh(), nn.Sigmoid()])
    group = dist.new_group([0, 1])
    with fastev.watch(model, writer, distributed=group, every=None) as watcher, watcher.record(4):
        for part in range(2):
            model[rank](batch(part))
            model[2](batch(part))


@scenario
def collectives_by_depth(rank, writer):
    found = []
    for depth in (1, 12):
        model = nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(6, 6), nn.ReLU())))
        with fastev.watch(model, writer, distributed=True, every=2, prefix=f"{depth}") as watcher:
            for _ in range(2):
                with collectives() as used:
                    model(batch()).sum().backward()
                    watcher.step()
                found.append(used)
    return found


@scenario
def nan_on_rank_1(rank, writer):
    model = nn.parallel.DistributedDataParallel(Residual())
    optimizer = adam(model)

    def loss_at(step):
        model.module.blocks[2].fault = (lambda y: (y - 9).log()) if (rank, step) == (1, 5) else None
        return loss_of(model, step)

    with fastev.watch(model, writer, optimizer=optimizer, distributed=True) as watcher:
        fit(model, optimizer, 8, loss_at)
    return [(one.step, one.where[0]) for one in watcher.findings]


@scenario_since(2, 6)
def sharded_and_clipped(rank, writer):
    model, norms = sharded(), []
    optimizer = adam(model)
    with fastev.watch(model, writer, optimizer=optimizer, every=4):
        for step in range(6):
            optimizer.zero_grad()
            model(batch(2 * step + rank)).square().mean().backward()
            norms.append(whole(nn.utils.clip_grad_norm_(model.parameters(), 1e-3)).item())
            optimizer.step()
    return norms


@scenario
def failure_on_one_rank(rank, writer):
    model = mlp()
    watcher = fastev.watch(model, writer, distributed=True)
    with collectives() as used, contextlib.suppress(ZeroDivisionError), watcher:
        if rank == 0:
            with watcher.record(0):
                model(batch())
                raise ZeroDivisionError
    return used


@scenario
def missing_rank(rank, writer):
    message, patience = None, ranks.HANDSHAKE_SECONDS
    if rank == 0:
        ranks.HANDSHAKE_SECONDS = 0.3
        try:
            fastev.watch(mlp(), writer, distributed=True)
        except RuntimeError as error:
            message = str(error)
        ranks.HANDSHAKE_SECONDS = patience
    dist.barrier()
    one_step(mlp(), writer, batch(), distributed=True)
    return message


@scenario
def fsdp1(rank, writer):
    try:
        fastev.watch(FullyShardedDataParallel(mlp(), device_id=torch.device("cpu")), writer)
    except TypeError as error:
        return str(error)


def main(rank, directory):
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", (directory / "store").as_uri(), patience, 2, rank)
    results = {}
    for function in SCENARIOS:
        name = function.__name__
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            with fastev.SummaryWriter(directory / name / str(rank)) as writer:
                result = function(rank, writer)
        results[name] = (
            result,
            [str(w.message) for w in said if str(w.message).startswith("fastev: ")],
        )
        dist.barrier()
    torch.save(results, directory / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
