"""A model's parameters as they are now, and which optimizer answers for which."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import nn
from torch.optim import Optimizer

from fastev.watching.optimizers import tensors_of
from fastev.watching.selection import Selector, pick_parameters, places

Named: TypeAlias = dict[str, nn.Parameter]


class _Share(NamedTuple):
    """What one optimizer answers for in a step."""

    weights: Named
    grads: Named
    copied: frozenset[int]  # The parameters of which it steps master copies.
    graded: bool  # Whether any of its parameters has a gradient, chosen or not.


class Survey:
    """One walk of the model, which serves all the optimizers of a step."""

    def __init__(self, model: nn.Module, weights: Sequence[Selector], grads: Sequence[Selector]):
        tree = places(model)
        self.all = _ready(pick_parameters(tree, (True,)))
        self.weights, self.grads = (
            self.all if parts == (True,) else _ready(pick_parameters(tree, parts)) if parts else {}
            for parts in (weights, grads)
        )
        self.shares: dict[int, _Share] = {}
        self._taken: set[str] = set()
        self._unheld: list[nn.Parameter] | None = None

    def share(self, optimizer: Optimizer | None, followed: Iterable[Optimizer]) -> _Share:
        """A parameter that several hold belongs to the first that steps."""
        if optimizer is None:
            return _Share(self.weights, self.grads, frozenset(), any_graded(self.all.values()))
        if id(optimizer) not in self.shares:
            names, copied = self.stepped_by(optimizer, followed)
            names = [name for name in names if name not in self._taken]
            self._taken.update(names)
            self.shares[id(optimizer)] = _Share(
                {name: self.all[name] for name in names if name in self.weights},
                {name: self.all[name] for name in names if name in self.grads},
                copied,
                any_graded(self.all[name] for name in names),
            )
        return self.shares[id(optimizer)]

    def stepped_by(
        self, optimizer: Optimizer, followed: Iterable[Optimizer]
    ) -> tuple[list[str], frozenset[int]]:
        """The names of its parameters, and the ids of those among them that it has copies of."""
        tensors = {id(tensor): tensor for tensor in tensors_of(optimizer)}
        foreign = [t for key, t in tensors.items() if key not in self._index and _is_ready(t)]
        copied = frozenset(map(id, self._originals(foreign, followed)) if foreign else ())
        own = {key for key in tensors if key in self._index} | copied
        return [name for _, name in sorted(map(self._index.__getitem__, own))], copied

    @functools.cached_property
    def _index(self) -> dict[int, tuple[int, str]]:
        return {id(p): (place, name) for place, (name, p) in enumerate(self.all.items())}

    def _originals(
        self, foreign: list[torch.Tensor], followed: Iterable[Optimizer]
    ) -> list[nn.Parameter]:
        """The parameters that these tensors, which are not the model's, may be copies of."""
        if self._unheld is None:
            held = {id(tensor) for optimizer in followed for tensor in tensors_of(optimizer)}
            self._unheld = [p for p in self.all.values() if id(p) not in held]
        if len(self._unheld) == len(self.all):
            return self._unheld
        shapes = {tensor.shape for tensor in foreign if tensor.element_size() >= 4}
        return [p for p in self._unheld if p.element_size() < 4 and p.shape in shapes]


def _ready(named: Named) -> Named:
    return {name: parameter for name, parameter in named.items() if _is_ready(parameter)}


def _is_ready(tensor: torch.Tensor) -> bool:
    return not (nn.parameter.is_lazy(tensor) or tensor.is_meta)


def any_graded(parameters: Iterable[nn.Parameter]) -> bool:
    return any(parameter.grad is not None for parameter in parameters)
