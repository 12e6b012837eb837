"""A model's own parameters, and this rank's shards of them, whichever library has divided them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from fastev.inputs.arrays import is_dtensor
from fastev.watching.distributed import deepspeed_internals, fsdp_internals
from fastev.watching.distributed.fsdp_internals import notice, parameters_of
from fastev.watching.distributed.shard import Shard, Split

__all__ = ["is_first_holder", "notice", "parameters_of", "shard_of", "split_of", "wrapped_names"]


def wrapped_names(module: nn.Module) -> Sequence[str]:
    """What it calls the module inside it, if it is the wrapper of one of these libraries."""
    if fsdp_internals.is_wrapper(module):
        return [fsdp_internals.WRAPPED]
    return ["module"] * deepspeed_internals.is_engine(module)


def shard_of(parameter: Any) -> Shard | None:
    """None for an ordinary parameter, and for a DTensor, which describes itself."""
    return fsdp_internals.shard_of(parameter) or deepspeed_internals.shard_of(parameter)


def split_of(parameter: Any) -> Split | None:
    """None if this rank has it all."""
    if is_dtensor(parameter):
        size = parameter.to_local().numel() * is_first_holder(parameter)
        return Split(sorted(parameter.device_mesh.mesh.flatten().tolist()), size)
    shard = None if parameter is None else shard_of(parameter)
    return shard.split if shard and len(shard.split.ranks) > 1 else None


def is_first_holder(tensor: Any) -> bool:
    """Whether no rank before this one has the same part of a DTensor."""
    if (coordinate := tensor.device_mesh.get_coordinate()) is None:
        return False
    places = zip(tensor.placements, coordinate, strict=True)
    return not any(place.is_replicate() and index for place, index in places)
