"""Gradients and activations of a Keras model on the torch backend.

A Keras optimizer has no hooks, and torch's tree of modules lacks the layers that are kept in lists,
so `fastev.watch` does not fit. Its means of counting and reporting do.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras

from fastev.checks.tags import ACTIVATIONS, GRADS, Key
from fastev.inputs.arguments import stamp
from fastev.inputs.arrays import is_tensor
from fastev.integrations._keras_internals import around_next_step, around_update, why_no_updates
from fastev.integrations._keras_weights import named_layers, named_weights
from fastev.outlet import Outlet
from fastev.torch_internals import recomputing, why_no_module_hooks
from fastev.watching.attach import Hooks
from fastev.watching.collectors import LocalCollector
from fastev.watching.error_boundary import ErrorBoundary
from fastev.writer import SummaryWriter


class Probe:
    """Logs the activations of each chosen epoch's first batch, and its first update's gradients."""

    def __init__(
        self, model: Any, writer: SummaryWriter, grads: bool, activations: bool, alarm: bool
    ) -> None:
        """With `alarm`, it warns of the first values that are not finite."""
        self._model, self._outlet = model, Outlet(writer)
        self._grads, self._activations, self._alarm = grads, activations, alarm
        self._boundary = ErrorBoundary()
        self._reporter = self._outlet.reporter(show_weights=False)
        self._collector: LocalCollector | None = None
        self._waiting: list[Any] = []  # The optimizers that have not updated in this epoch.
        self._first_batch = False
        if activations and (reason := why_no_module_hooks()):
            self._boundary.warn_once(f"write_activations logs nothing: {reason}")
            self._activations = False

    def begin_epoch(self) -> None:
        self._collector = LocalCollector(self._boundary, self._outlet)
        self._waiting = optimizers_of(self._model) if self._grads else []
        if reason := next(filter(None, map(why_no_updates, self._waiting)), ""):
            self._boundary.warn_once(f"write_grads logs nothing: {reason}")
            self._grads, self._waiting = False, []
        self._first_batch = self._activations

    def end_epoch(self, epoch: int) -> None:
        collector, self._collector = self._collector, None
        if collector is None:
            return
        if self._grads and not any(key.kind == GRADS for key in collector.keys):
            self._boundary.warn_once("write_grads saw no update by a Keras optimizer in an epoch")
        with self._boundary.logging(f"epoch {epoch}"):
            report = functools.partial(self._reporter.report, "", epoch, alarm=self._alarm)
            collector.publish(report, stamp(epoch))

    def before_batch(self) -> None:
        if self._collector is not None and (self._first_batch or self._waiting):
            around_next_step(self._model, self._hooked(self._collector))

    @contextlib.contextmanager
    def _hooked(self, collector: LocalCollector) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if self._first_batch:
                self._first_batch = False
                self._hook_layers(collector, undo)
            for optimizer in self._waiting:
                take = functools.partial(self._take_gradients, collector, optimizer)
                undo.enter_context(around_update(optimizer, take))
            yield

    def _hook_layers(self, collector: LocalCollector, undo: contextlib.ExitStack) -> None:
        def took(path: str, layer: Any, args: Any, output: Any) -> None:
            if not recomputing():
                with self._boundary.logging(f"{ACTIVATIONS}/{path}"):
                    if (first := first_float(output)) is not None:
                        collector.add([(Key(ACTIVATIONS, path), first)])

        hooks = Hooks()
        undo.callback(hooks.remove)
        for path, layer in named_layers(self._model).items():
            # The output of a sub-model or a cell is that of a layer inside or around it.
            is_cell = hasattr(layer, "state_size") and not isinstance(layer, keras.layers.RNN)
            if not (isinstance(layer, keras.Model) or is_cell):
                hooks.after(layer, functools.partial(took, path))

    def _take_gradients(
        self, collector: LocalCollector, optimizer: Any, grads: Any, unclipped: Any, weights: Any
    ) -> None:
        if optimizer in self._waiting:
            self._waiting.remove(optimizer)
            with self._boundary.logging(GRADS):
                names = {id(w): name for name, w in named_weights(self._model).items()}
                pairs = zip(map(id, weights), grads, strict=True)
                collector.add([(Key(GRADS, names[w]), grad) for w, grad in pairs if w in names])


def first_float(value: Any) -> Any:
    tensors = filter(is_tensor, [value] if is_tensor(value) else keras.tree.flatten(value))
    return next((one for one in tensors if one.is_floating_point() and not one.is_meta), None)


def optimizers_of(model: Any) -> list[Any]:
    """Those that the model holds, such as a GAN's two, with wrappers replaced by their contents."""

    def contents(value: Any) -> Iterator[Any]:
        if isinstance(value, list | tuple):
            for item in value:
                yield from contents(item)
        elif isinstance(value, keras.Optimizer):
            inner = getattr(value, "inner_optimizer", None) or getattr(value, "optimizers", None)
            yield from contents(inner) if inner else [value]

    return list(dict.fromkeys(contents(list(vars(model).values()))))
