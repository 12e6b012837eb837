"""Weights, gradients and updates. They are looked up afresh at each logged step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from fastev.arrays import is_dtensor
from fastev.health.tags import GRADS, UPDATES, WEIGHTS, Key
from fastev.hooks.collectors import Collector, Keyed
from fastev.hooks.selection import Selector, pick_parameters, places
from fastev.kernels import dispatch
from fastev.torch_internals import gradient_scale

_BATCH_VALUES = 1 << 24


class Parameters:
    def __init__(
        self,
        model: nn.Module,
        optimizers: list[Optimizer],
        weights: Sequence[Selector],
        grads: Sequence[Selector],
        updates: bool,
    ) -> None:
        tree = places(model)
        pick_parameters(tree, weights, "weights")
        pick_parameters(tree, grads, "grads")
        self._model, self._optimizers = model, optimizers
        self._weights = weights or ((True,) if updates else ())  # A ratio needs its weight.
        self._grads, self._updates = grads, updates
        self._before: dict[Optimizer, list[tuple[str, nn.Parameter, torch.Tensor]]] = {}
        self._rest: dict[str, nn.Parameter] | None = None  # The weights that `take` left out.

    def expect(self, steps: int) -> None:
        """Have the kernels ready for so many logged steps."""
        grads = (p for p in self._pick(self._grads).values() if p.requires_grad)
        dispatch.expect([*self._pick(self._weights).values(), *grads], steps)

    def take(self, collector: Collector, optimizer: Optimizer | None) -> None:
        """Add the weights and gradients that `optimizer` is about to use, or all of them."""
        weights = self._pick(self._weights)
        grads = weights if self._grads == self._weights else self._pick(self._grads)
        if optimizer is not None:
            owners = self._owners()
            # An optimizer that holds master copies of the parameters answers for the originals.
            copies = not any(id(p) in owners for p in self._model.parameters())
            unowned = self._optimizers[0] if copies else None
            own = {n: p for n, p in weights.items() if owners.get(id(p), unowned) is optimizer}
            weights, self._rest = own, {n: p for n, p in weights.items() if n not in own}
            grads = {n: p for n, p in grads.items() if owners.get(id(p), unowned) is optimizer}
            if self._updates:
                self._before[optimizer] = [
                    (name, p, p.detach().clone()) for name, p in weights.items() if p.requires_grad
                ]
        _add(collector, ((Key(WEIGHTS, name), p) for name, p in weights.items()))
        scale = gradient_scale(optimizer) if grads else None
        _add(collector, _gradients(grads, scale), computed=scale is not None)

    def take_rest(self, collector: Collector) -> None:
        """Add the weights that no optimizer has stepped."""
        rest, self._rest = self._pick(self._weights) if self._rest is None else self._rest, None
        named = ((Key(WEIGHTS, name), p) for name, p in rest.items())
        _add(collector, [entry for entry in named if entry[0] not in collector.keys])

    def take_updates(self, collectors: list[Collector], optimizer: Optimizer) -> None:
        """Add what the optimizer has changed since `take`."""
        before = self._before.pop(optimizer, [])
        for collector in collectors:
            updates = ((Key(UPDATES, name), _wide(p) - _wide(old)) for name, p, old in before)
            _add(collector, updates, computed=True)

    def _pick(self, selection: Sequence[Selector]) -> dict[str, nn.Parameter]:
        picked = pick_parameters(places(self._model), selection) if selection else {}
        return {n: p for n, p in picked.items() if not (nn.parameter.is_lazy(p) or p.is_meta)}

    def _owners(self) -> dict[int, Optimizer]:
        return {
            id(parameter): optimizer
            for optimizer in reversed(self._optimizers)
            for group in optimizer.param_groups
            for parameter in group["params"]
        }


def _gradients(named: dict[str, nn.Parameter], scale: torch.Tensor | None) -> Iterator[Keyed]:
    for name, parameter in named.items():
        if (grad := parameter.grad) is not None:
            if scale is not None:
                factor = scale.reshape(()).to(grad.device, non_blocking=not grad.is_cpu)
                grad = _wide(grad) / factor
            yield Key(GRADS, name), grad


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.element_size() < 4 else tensor


def _add(collector: Collector, entries: Iterable[Keyed], computed: bool = False) -> None:
    """Values that are computed on the way go in batches, so as not to exist all at once."""
    batch: list[Keyed] = []
    size = 0
    for key, tensor in entries:
        if tensor.dtype.is_complex and not is_dtensor(tensor):
            tensor = torch.view_as_real(tensor.resolve_conj())
        batch.append((key, tensor))
        if computed and (size := size + tensor.numel()) >= _BATCH_VALUES:
            collector.add(batch)
            batch, size = [], 0
    if batch:
        collector.add(batch)
