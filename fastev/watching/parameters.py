"""Weights, gradients and updates. They are looked up afresh at each logged step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch import nn
from torch.optim import Optimizer

from fastev.checks.tags import GRADS, UPDATES, WEIGHTS, Key
from fastev.inputs.arrays import is_dtensor, is_packed, plain_tensor
from fastev.kernels import dispatch
from fastev.torch_internals import gradient_scale
from fastev.watching.collectors import Collector, Keyed
from fastev.watching.error_boundary import ErrorBoundary
from fastev.watching.survey import Named, Survey, any_graded
from fastev.watching.wishes import Wishes

_BATCH_VALUES = 1 << 24


class Parameters:
    def __init__(self, wishes: Wishes, boundary: ErrorBoundary) -> None:
        self._model, self._boundary = wishes.model, boundary
        self._grads, self._updates = wishes.grads, wishes.updates
        self._weights = wishes.weights or ((True,) if self._updates else ())  # For the ratios.
        self._before: dict[int, list[tuple[str, nn.Parameter, torch.Tensor]]] = {}
        self._surveyed: Survey | None = None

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
        if originals and not any_graded(originals):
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

    def _survey(self) -> Survey:
        if self._surveyed is None:
            self._surveyed = Survey(self._model, self._weights, self._grads)
        return self._surveyed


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
