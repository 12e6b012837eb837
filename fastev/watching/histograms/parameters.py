"""Weights, gradients and updates. They are chosen afresh at each logged step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from fastev.checks.events import Update
from fastev.checks.tags import GRADS, UPDATES, WEIGHTS, Key
from fastev.inputs.arrays import is_dtensor, is_packed, plain_tensor
from fastev.kernels import dispatch
from fastev.watching.error_boundary import ErrorBoundary
from fastev.watching.histograms.collectors import Collector, Keyed
from fastev.watching.model_index import ModelIndex
from fastev.watching.options import Options
from fastev.watching.selection import Selector, pick_parameters

_BATCH_VALUES = 1 << 24
_APART = (
    "this rank has only a part of each; call it on every rank, after sharding the model and "
    "without distributed=False"
)


class Parameters:
    def __init__(self, options: Options, index: ModelIndex, boundary: ErrorBoundary) -> None:
        self._options, self._index, self._boundary = options, index, boundary
        self._weights: set[str] = set()
        self._grads: set[str] = set()
        self._chosen_among: object = None
        self._before: dict[str, torch.Tensor] = {}
        self._owners: dict[str, int] = {}  # A parameter that several hold is the first one's.

    def choose(self) -> None:
        """Begin a step, with the parameters that the model has now."""
        options = self._options
        self._index.refresh()
        self._owners.clear()
        self._chosen_among = self._index.names
        if tree := self._index.tree() if {*options.weights, *options.grads} - {True} else []:
            self._weights, self._grads = (
                set(pick_parameters(tree, parts)) for parts in (self._ratios_need(), options.grads)
            )
        elif self._index.root() is not None:
            everything = set(self._index.names)
            self._weights = everything if self._ratios_need() else set()
            self._grads = everything if options.grads else set()
        self._leave_out_shards()

    def _leave_out_shards(self) -> None:
        """Those of FSDP1 and ZeRO, unless they merge. Alone, one is no sample of its parameter."""
        index = self._index
        apart = (name for name, one in index.splits.items() if not one.is_among(index.merging))
        hidden = index.shards.keys() & (index.shards if index.why_hidden else apart)
        if index.why_hidden or not hidden.isdisjoint(self._weights | self._grads):
            self._weights, self._grads = self._weights - hidden, set()
            self._boundary.give_up(
                f"watch leaves out the gradients and any sharded weights, since "
                f"{index.why_hidden or _APART}",
                GRADS,
            )

    def is_outdated(self) -> bool:
        return self._chosen_among is not self._index.names

    def expect(self, steps: int) -> None:
        """Have the kernels ready for so many logged steps."""
        self.choose()
        named = list(zip(self._index.names, self._index.weights(), strict=True))
        weights = [one for name, one in named if name in self._weights]
        grads = [one for name, one in named if name in self._grads and one.requires_grad]
        dispatch.expect([*weights, *grads], steps)

    def take_weights(self, collector: Collector, update: Update, keep: bool = False) -> None:
        """Those that the collector lacks. With `keep`, copy them for `take_updates`."""
        named = self._share(update, update.weights, self._weights)
        new = {name: one for name, one in named if Key(WEIGHTS, name) not in collector.keys}
        _add(collector, ((Key(WEIGHTS, name), one) for name, one in new.items()))
        for name, weight in new.items() if keep else ():
            if weight.requires_grad and name in update.copied:
                self._boundary.warn_once(
                    f"watch leaves out the updates, since {type(update.optimizer).__name__} steps "
                    "copies of the parameters, and the model's own change later; pass updates=False"
                )
            elif weight.requires_grad:
                with self._boundary.logging(f"{UPDATES}/{name}"):
                    self._before[name] = _values(weight).clone()

    def take_grads(self, collector: Collector, update: Update) -> None:
        grads = dict(self._share(update, update.grads, self._grads))
        copies = [name for name in update.copied if self._index.infos[name].trainable]
        if update.why_no_grads and self._grads:
            self._boundary.warn_once(update.why_no_grads, GRADS)
        elif self._grads.intersection(copies) and grads.keys().isdisjoint(copies):
            self._boundary.warn_once(
                f"watch finds no gradients, since {type(update.optimizer).__name__} steps copies "
                "of the parameters and `.grad` is None by then; leave optimizer= "
                "out and call watcher.step() while the gradients are there, or pass grads=False",
                GRADS,
            )
        scale = update.loss_scale if update.scaled and update.optimizer else None
        if update.clipping and self._grads:
            if (divisor := update.clipping(collector.add_up)) is None:
                return
            scale = update.loss_scale * divisor
        _add(collector, _gradients(grads, scale), computed=scale is not None)

    def take_rest(self, collector: Collector) -> None:
        """Add the weights that no optimizer has stepped."""
        self._owners.clear()
        self.take_weights(collector, Update(None, self._index.names, self._index.weights()))

    def take_updates(self, collectors: list[Collector], update: Update) -> None:
        """Add what the optimizer has changed since `take_weights`."""
        named = zip(update.names, update.weights, strict=True)
        kept = [(name, one, self._before.pop(name)) for name, one in named if name in self._before]
        for collector in collectors:
            updates = ((Key(UPDATES, n), _wide(_values(p)) - _wide(old)) for n, p, old in kept)
            _add(collector, updates, computed=True)

    def forget(self) -> None:
        self._before.clear()

    def _ratios_need(self) -> tuple[Selector, ...]:
        return self._options.weights or (True,) * self._options.updates

    def _share(self, update: Update, tensors: Any, chosen: set[str]) -> Iterator[tuple[str, Any]]:
        key = id(update.optimizer)
        for name, tensor in zip(update.names, tensors, strict=True):
            is_own = update.optimizer is None or self._owners.setdefault(name, key) == key
            if is_own and name in chosen and tensor is not None:
                yield name, tensor


def _values(parameter: torch.Tensor) -> torch.Tensor:
    return parameter.detach() if is_dtensor(parameter) else plain_tensor(parameter)


def _gradients(grads: dict[str, torch.Tensor], scale: torch.Tensor | None) -> Iterator[Keyed]:
    for name, grad in grads.items():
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
