"""Finding torch's optimizers in what a user passes, which may be a wrapper of any make."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from numbers import Real
from typing import Any

import torch
from torch.optim import Optimizer

from fastev.inputs.arrays import describe

AUTO = "auto"


class Followed:
    """An optimizer whose steps count. Its state is not kept alive once the user has dropped it."""

    def __init__(self, optimizer: Optimizer, inner: Iterable[Followed]) -> None:
        self.optimizer = weakref.ref(optimizer)
        self.held = frozenset(map(id, tensors_of(optimizer)))
        self.leaves: frozenset[Followed] = frozenset(leaf for one in inner for leaf in one.leaves)
        """The innermost optimizers that a step of this one stands for."""
        self.leaves = self.leaves or frozenset([self])


def rates_of(optimizer: Optimizer) -> dict[int, Any]:
    """Each group's learning rate, by the id of its first parameter. ZeRO-3 empties them all."""
    groups = getattr(optimizer, "param_groups", ())
    return {
        id(group["params"][0] if group["params"] else group): group["lr"]
        for group in [one for one in groups if one["params"]] or groups
        if isinstance(group.get("lr"), Real | torch.Tensor)
    }


def checked_optimizers(given: Any) -> list[Optimizer]:
    """The optimizers that are named, which for None and "auto" are none."""
    if given is None or (isinstance(given, str) and given == AUTO):
        return []
    several = isinstance(given, Iterable) and not isinstance(given, str | Optimizer)
    found = []
    for one in (given.values() if isinstance(given, dict) else given) if several else [given]:
        if not (own := outermost(one)):
            raise TypeError(
                f'optimizer takes torch optimizers, their wrappers or "{AUTO}", got {describe(one)}'
            )
        found += own
    return list(dict.fromkeys(found))


def outermost(given: Any) -> list[Optimizer]:
    """The optimizers whose steps are those of `given`.

    A wrapper with an `optimizer`, such as accelerate's or Lightning's, may only accumulate in its
    own step, so that one stands for it.
    """
    seen = {id(given)}
    while _may_step(inner := getattr(given, "optimizer", None)) and id(inner) not in seen:
        seen.add(id(given := inner))
    return [given] if isinstance(given, Optimizer) else wrapped_by(given)


def wrapped_by(wrapper: Any, depth: int = 3) -> list[Optimizer]:
    """The optimizers among its attributes, and in any lists, dicts and wrappers there."""
    found: list[Optimizer] = []
    for value in getattr(wrapper, "__dict__", {}).values() if depth else ():
        parts = value.values() if type(value) is dict else value
        for part in parts if type(value) in (list, tuple, dict) else [value]:
            if isinstance(part, Optimizer):
                found.append(part)
            elif _may_step(part):
                found += wrapped_by(part, depth - 1)
    return [one for one in dict.fromkeys(found) if one is not wrapper]


def tensors_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (one for group in getattr(optimizer, "param_groups", ()) for one in group["params"])


def _may_step(value: object) -> bool:
    return hasattr(type(value), "step") and hasattr(value, "zero_grad")
