"""Deciding whether `watch` communicates, and meeting the other ranks."""

from __future__ import annotations

import collections
import contextlib
import datetime
import pickle
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from fastev.inputs.arrays import describe, is_dtensor
from fastev.torch_internals import group_store

HANDSHAKE_SECONDS = 120.0

_PATIENCE = datetime.timedelta(minutes=30)  # As for torch's own groups.
_meetings: collections.Counter[str] = collections.Counter()


class Ranks(NamedTuple):
    group: dist.ProcessGroup
    host_group: Any  # The same ranks, for what must not wait for a device.
    twins: list[int]  # Earlier ranks of the group that tensor parallelism gives the same input.
    store: Any  # A part of the group's store that is this watcher's alone, if torch gives it.


def is_running() -> bool:
    return dist.is_available() and dist.is_initialized()


def own_rank() -> int | None:
    """None unless there are several."""
    return dist.get_rank() if is_running() and dist.get_world_size() > 1 else None


def chosen_group(model: nn.Module, distributed: Any) -> dist.ProcessGroup | None:
    """The group whose ranks merge their values, if any."""
    if distributed is None:
        distributed = any(map(is_dtensor, model.parameters()))
    if isinstance(distributed, bool):
        return dist.group.WORLD if distributed and is_running() else None
    if not (dist.is_available() and isinstance(distributed, dist.ProcessGroup)):
        raise TypeError(
            "distributed takes None, a bool or a process group that this rank is in, "
            f"got {describe(distributed)}"
        )
    return distributed


def meet(model: nn.Module, group: dist.ProcessGroup) -> Ranks:
    """Wait for every rank of the group to call this too."""
    store = _handshake(group)
    members = dist.get_process_group_ranks(group)
    host_group: Any = group
    if not carries(group, "cpu"):
        if store is None:
            part = group is not dist.group.WORLD
            host_group = dist.new_group(members, backend="gloo", use_local_synchronization=part)
        else:  # `new_group` hangs if the members are in unequal numbers of groups.
            host_group = dist.ProcessGroupGloo(store, group.rank(), group.size(), _PATIENCE)
    twins = [members.index(rank) for rank in _tensor_parallel_ranks(model) if rank in members]
    return Ranks(group, host_group, [twin for twin in twins if twin < group.rank()], store)


def carries(group: dist.ProcessGroup, device_type: str) -> bool:
    return f"{device_type}:" in dist.get_backend_config(group)


def gathered(group: Any, tensor: torch.Tensor) -> list[torch.Tensor]:
    """Each rank's tensor. torch's functions for these collectives refuse a group of our own."""
    found = [torch.empty_like(tensor) for _ in range(group.size())]
    group.allgather([found], [tensor]).wait()
    return found


def on_any(group: Any, flags: list[bool]) -> list[bool]:
    """Whether each flag is set on any rank."""
    mine = torch.tensor(flags, dtype=torch.uint8, device="cpu")
    return [bool(flag) for flag in torch.stack(gathered(group, mine)).any(0)]


def gathered_objects(group: Any, mine: object) -> list[Any]:
    data = bytearray(pickle.dumps(mine))
    longest = max(gathered(group, torch.tensor([len(data)], device="cpu")))
    padded = torch.frombuffer(data.ljust(int(longest)), dtype=torch.uint8)
    return [pickle.loads(theirs.numpy().tobytes()) for theirs in gathered(group, padded)]


def sum_on_first(group: Any, tensor: torch.Tensor) -> None:
    options = dist.ReduceOptions()
    options.rootRank = 0
    group.reduce([tensor], options).wait()


def rival(claim: str) -> int | None:
    """Another rank that has made the same claim first, if any. It waits for none."""
    if not is_running() or (store := group_store(dist.group.WORLD)) is None:
        return None
    first = int(store.compare_set(f"fastev/claims/{claim}", "", str(dist.get_rank())))
    return None if first == dist.get_rank() else first


def _handshake(group: dist.ProcessGroup) -> Any:
    """Through the store, since a collective that one rank misses would pair with the user's.

    It returns a part of that store which is this meeting's alone.
    """
    if (store := group_store(group)) is None:
        return None
    meeting = f"fastev/{_meetings[group.group_name]}"
    keys = [f"{meeting}/{rank}" for rank in range(group.size())]
    store.set(keys[group.rank()], "")
    try:
        store.wait(keys, datetime.timedelta(seconds=HANDSHAKE_SECONDS))
    except RuntimeError as error:
        missing: object = "some"
        with contextlib.suppress(RuntimeError):
            missing = [rank for rank, key in enumerate(keys) if not store.check([key])]
            store.delete_key(keys[group.rank()])
        raise RuntimeError(
            "with DTensors, distributed=True or a process group, every rank must call "
            f"fastev.watch (writer may be None off rank 0), but {missing} of the ranks did not "
            f"within {HANDSHAKE_SECONDS:g} s; pass distributed=False to log only this rank's view"
        ) from error
    _meetings[group.group_name] += 1
    return dist.PrefixStore(f"{meeting}/hosts", store)  # type: ignore[attr-defined]


def _tensor_parallel_ranks(model: nn.Module) -> list[int]:
    """Those along the mesh's last dimension, unless FSDP accounts for all the sharding."""
    # The methods of `FSDPModule`, a class that has moved between versions.
    by_fsdp = any(hasattr(m, "unshard") and hasattr(m, "reshard") for m in model.modules())
    parameters: list[Any] = [p for p in model.parameters() if is_dtensor(p)]
    for parameter in parameters:
        if sum(not place.is_replicate() for place in parameter.placements) > by_fsdp:
            mesh = parameter.device_mesh
            if mesh.get_coordinate() is not None:
                return dist.get_process_group_ranks(mesh.get_group(mesh.ndim - 1))
    return []
