"""Weights, gradients and updates. They are looked up afresh at each logged step."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import nn
from torch.optim import Optimizer

from fastev.arrays import is_dtensor, is_packed, plain_tensor
from fastev.health.tags import GRADS, UPDATES, WEIGHTS, Key
from fastev.hooks.collectors import Collector, Keyed
from fastev.hooks.error_boundary import ErrorBoundary
from fastev.hooks.optimizers import tensors_of
from fastev.hooks.selection import Selector, pick_parameters, places
from fastev.hooks.wishes import Wishes
from fastev.kernels import dispatch
from fastev.torch_internals import gradient_scale

_BATCH_VALUES = 1 << 24

Named: TypeAlias = dict[str, nn.Parameter]


class _Share(NamedTuple):
    """What one optimizer answers for in a step."""

    weights: Named
    grads: Named
    copied: frozenset[int]  # The parameters of which it steps master copies.
    graded: bool  # Whether any of its parameters has a gradient, chosen or not.


class _Survey:
    """One walk of the model, which serves all the optimizers of a step."""

    def __init__(self, model: nn.Module, weights: Sequence[Selector], grads: Sequence[Selector]):
        tree = places(model)
        self.all = _ready(pick_parameters(tree, (True,)))
        self.weights, self.grads = (
            self.all if parts == (True,) else _ready(pick_parameters(tree, parts)) if parts else {}
            for parts in (weights, grads)
        )
        self.shares: dict[int, _Share] = {}
        self._taken: set[int] = set()
        self._unheld: list[nn.Parameter] | None = None

    def share(self, optimizer: Optimizer | None, followed: Iterable[Optimizer]) -> _Share:
        """A parameter that several hold belongs to the first that steps."""
        if optimizer is None:
            return _Share(self.weights, self.grads, frozenset(), _any_graded(self.all.values()))
        if id(optimizer) not in self.shares:
            tensors = {id(tensor): tensor for tensor in tensors_of(optimizer)}
            foreign = [t for key, t in tensors.items() if key not in self._index and _is_ready(t)]
            copied = frozenset(map(id, self._originals(foreign, followed)) if foreign else ())
            own = ({key for key in tensors if key in self._index} | copied) - self._taken
            self._taken |= own
            names = [name for _, name in sorted(map(self._index.__getitem__, own))]
            self.shares[id(optimizer)] = _Share(
                {name: self.all[name] for name in names if name in self.weights},
                {name: self.all[name] for name in names if name in self.grads},
                copied,
                _any_graded(self.all[name] for name in names),
            )
        return self.shares[id(optimizer)]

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


class Parameters:
    def __init__(self, wishes: Wishes, boundary: ErrorBoundary) -> None:
        self._model, self._boundary = wishes.model, boundary
        self._grads, self._updates = wishes.grads, wishes.updates
        self._weights = wishes.weights or ((True,) if self._updates else ())  # For the ratios.
        self._before: dict[int, list[tuple[str, nn.Parameter, torch.Tensor]]] = {}
        self._surveyed: _Survey | None = None

    def expect(self, steps: int) -> None:
        """Have the kernels ready for so many logged steps."""
        survey = self._survey()
        self.forget()
        grads = (p for p in survey.grads.values() if p.requires_grad)
        dispatch.expect([*survey.weights.values(), *grads], steps)

    def forget(self) -> None:
        """Begin a step, with the parameters that the model will have then."""
        self._surveyed = None
        self._before.clear()

    def take(
        self, collector: Collector, optimizer: Optimizer | None, followed: Iterable[Optimizer]
    ) -> bool:
        """Add what `optimizer` is about to use, or all. Say whether there are any gradients."""
        if optimizer is None:
            self._surveyed = None
        weights, grads, copied, graded = self._survey().share(optimizer, followed)
        _add(collector, ((Key(WEIGHTS, name), p) for name, p in weights.items()))
        originals = [p for p in grads.values() if id(p) in copied and p.requires_grad]
        if originals and not _any_graded(originals):
            self._boundary.warn_once(
                f"watch finds no gradients, since {type(optimizer).__name__} steps copies of the "
                "parameters and `.grad` is None by then, as under ZeRO; leave optimizer= out and "
                "call watcher.step() while the model has its gradients, or pass grads=False",
                GRADS,
            )
        if self._updates and optimizer is not None:
            self._keep(optimizer, weights, copied)
        scale = gradient_scale(optimizer) if grads else None
        _add(collector, _gradients(grads, scale), computed=scale is not None)
        return graded

    def take_rest(self, collector: Collector) -> None:
        """Add the weights that no optimizer has stepped."""
        named = ((Key(WEIGHTS, name), p) for name, p in self._survey().weights.items())
        _add(collector, [entry for entry in named if entry[0] not in collector.keys])

    def take_updates(self, collectors: list[Collector], optimizer: Optimizer) -> None:
        """Add what the optimizer has changed since `take`."""
        before = self._before.pop(id(optimizer), [])
        for collector in collectors:
            updates = (
                (Key(UPDATES, name), _wide(_values(p)) - _wide(old)) for name, p, old in before
            )
            _add(collector, updates, computed=True)

    def _keep(self, optimizer: Optimizer, weights: Named, copied: frozenset[int]) -> None:
        kept = self._before[id(optimizer)] = []
        for name, parameter in weights.items():
            if parameter.requires_grad and id(parameter) in copied:
                self._boundary.warn_once(
                    f"watch leaves out the updates, since {type(optimizer).__name__} steps copies "
                    "of the parameters, and the model's own change later; pass updates=False"
                )
            elif parameter.requires_grad:
                with self._boundary.logging(f"{UPDATES}/{name}"):
                    kept.append((name, parameter, _values(parameter).clone()))

    def _survey(self) -> _Survey:
        if self._surveyed is None:
            self._surveyed = _Survey(self._model, self._weights, self._grads)
        return self._surveyed


def _ready(named: Named) -> Named:
    return {name: parameter for name, parameter in named.items() if _is_ready(parameter)}


def _is_ready(tensor: torch.Tensor) -> bool:
    return not (nn.parameter.is_lazy(tensor) or tensor.is_meta)


def _any_graded(parameters: Iterable[nn.Parameter]) -> bool:
    return any(parameter.grad is not None for parameter in parameters)


def _values(parameter: nn.Parameter) -> torch.Tensor:
    return parameter.detach() if is_dtensor(parameter) else plain_tensor(parameter)


def _gradients(named: Named, scale: torch.Tensor | None) -> Iterator[Keyed]:
    for name, parameter in named.items():
        if (grad := parameter.grad) is not None:
            if scale is not None:
                factor = scale.reshape(()).to(grad.device, non_blocking=not grad.is_cpu)
                grad = _wide(grad.detach()) / factor
            yield Key(GRADS, name), grad


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.element_size() < 4 else tensor


def _add(collector: Collector, entries: Iterable[Keyed], computed: bool = False) -> None:
    """Values that are computed or unpacked go in batches, so as not to exist all at once."""
    batch: list[Keyed] = []
    size = 0
    for key, tensor in entries:
        if tensor.dtype.is_complex and not is_dtensor(tensor):
            tensor = torch.view_as_real(tensor.detach().resolve_conj())
        batch.append((key, tensor))
        if (computed or is_packed(tensor)) and (size := size + tensor.numel()) >= _BATCH_VALUES:
            collector.add(batch)
            batch, size = [], 0
    if batch:
        collector.add(batch)
