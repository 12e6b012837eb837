"""What the rules can be shown on the torch backend: every update, and the outputs before it.

It measures what `hooks/checks.py` does, by the same means, so it never waits for a device.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from fastev.checks.pulse import Call, Change, Pulse, Units
from fastev.integrations._keras_anatomy import Anatomy
from fastev.integrations._keras_internals import (
    around_next_step,
    around_update,
    variables_of,
    why_no_updates,
)
from fastev.integrations._keras_torch import first_float, optimizers_of
from fastev.torch_internals import recomputing, why_no_module_hooks
from fastev.watching.attach import Hooks
from fastev.watching.checks import is_sampled
from fastev.watching.meter import Meter, Parcel, known, opened
from fastev.watching.outputs import MOST_CALLS
from fastev.watching.probes import LEAST_UNITS, unit_shares
from fastev.watching.samples import spaced

_CURVES = {
    keras.activations.relu: "relu",
    keras.activations.relu6: "relu",
    keras.activations.tanh: "tanh",
    keras.activations.sigmoid: "sigmoid",
}
_PROBABILITIES = (keras.activations.softmax, keras.activations.sigmoid)


@dataclasses.dataclass
class _Batch:
    """A pulse whose numbers may still be on a device."""

    step: int
    age: int
    anatomy: Anatomy
    sampled: bool
    calls: list[Any] = dataclasses.field(default_factory=list)
    inputs: list[Any] = dataclasses.field(default_factory=list)
    grads: dict[str, Any] = dataclasses.field(default_factory=dict)
    weights: dict[str, Any] = dataclasses.field(default_factory=dict)
    buffers: dict[str, Any] = dataclasses.field(default_factory=dict)
    # A sample of each weight's values before and after its update, and of its gradient.
    samples: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    held: set[int] = dataclasses.field(default_factory=set)
    rates: list[Any] = dataclasses.field(default_factory=list)
    units: dict[str, Units] = dataclasses.field(default_factory=dict)
    waiting: list[Units] = dataclasses.field(default_factory=list)  # Hidden, if a matrix follows.
    matrix: str = ""  # The last layer with one.
    parcels: Sequence[Parcel] = ()


class Pulses:
    def __init__(self, model: Any, outputs: bool) -> None:
        self._model, self._outputs = model, outputs and not why_no_module_hooks()
        self._meter, self._age, self._armed = Meter(), 0, False
        self._batch: _Batch | None = None
        self._anatomy = Anatomy(model)
        self._pending = collections.deque[_Batch]()
        self._error: Exception | None = None

    def before_batch(self, step: int, curious: bool) -> None:
        if sampled := curious or is_sampled(self._age):
            self._anatomy = Anatomy(self._model)
        self._batch = _Batch(step, self._age, self._anatomy, sampled)
        if not self._armed:  # A loop of the user's own may never call Keras's step.
            self._armed = True
            around_next_step(self._model, self._hooked())

    def after_batch(self, step: int, urgent: bool) -> Iterator[Pulse]:
        if self._error:
            raise self._error
        batch, self._batch = self._batch, None
        if batch:
            # There is no update while gradients accumulate, or when a loss scaler skips one.
            wanted = batch.grads or urgent
            if wanted:
                batch.buffers = self._norms(batch.anatomy.buffers)
            batch.parcels = self._meter.send()
            if wanted:
                self._age += 1
                self._pending.append(batch)
        return self._landed(wait=urgent)

    def after_epoch(self, step: int, epoch: int) -> Iterator[Pulse]:
        return self._landed(wait=True)  # Keras has just waited for the epoch's metrics.

    def _landed(self, wait: bool) -> Iterator[Pulse]:
        while self._pending and opened(self._pending[0].parcels, wait):
            yield _pulse(self._pending.popleft())

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[None]:
        self._armed = False
        with contextlib.ExitStack() as undo:
            self._safely(self._attach, undo)
            yield

    def _safely(self, work: Any, *arguments: Any) -> None:
        """An error is raised once the step is over."""
        try:
            if self._batch and not (self._error or (self._outputs and recomputing())):
                work(self._batch, *arguments)
        except Exception as error:
            self._error = error

    def _attach(self, batch: _Batch, undo: contextlib.ExitStack) -> None:
        def safe(*work: Any) -> Any:
            return functools.partial(self._safely, *work)

        for optimizer in optimizers_of(self._model):
            if not why_no_updates(optimizer):
                before = safe(functools.partial(self._before_update, optimizer))
                undo.enter_context(around_update(optimizer, before, safe(self._after_update)))
        if self._outputs:
            hooks = Hooks()
            undo.callback(hooks.remove)
            hooks.before(self._model, safe(self._take_inputs))
            for path, layer in batch.anatomy.blocks.items():
                hooks.after(layer, safe(functools.partial(self._take_output, path)))
            for path, layer in batch.anatomy.layers.items() if batch.sampled else ():
                hooks.after(layer, safe(functools.partial(self._take_units, path)))

    def _take_inputs(self, batch: _Batch, model: Any, args: Any) -> None:
        floats = (first_float(one) for one in keras.tree.flatten(args))
        batch.inputs += [self._meter.norm(one) for one in floats if one is not None]

    def _take_output(self, path: str, batch: _Batch, layer: Any, args: Any, output: Any) -> None:
        output = first_float(output)
        if output is None or not output.numel() or len(batch.calls) >= MOST_CALLS:
            return
        norm, given = self._meter.norm(output), None
        if not (isinstance(norm, float) and math.isfinite(norm)) and args:
            first = first_float(args)
            given = 0.0 if first is None else self._meter.norm(first)
        # The rules do not compare the size of a single number. Nor should they that of
        # probabilities, or of what a layer without weights rescales.
        compared = layer.trainable_weights and _activation(layer) not in _PROBABILITIES
        batch.calls.append((path, output.numel() if compared else 1, norm, given))

    def _take_units(self, path: str, batch: _Batch, layer: Any, args: Any, output: Any) -> None:
        if any(len(weight.shape) > 1 for weight in layer.weights):
            batch.units.update((one.name, one) for one in batch.waiting)
            batch.waiting, batch.matrix = [], path
        curve, output = _CURVES.get(_activation(layer)), first_float(output)
        if not (curve and batch.matrix and output is not None and output.requires_grad):
            return
        data_format = getattr(batch.anatomy.layers[batch.matrix], "data_format", None)
        if output.dim() > 1 and output.numel():
            values = output.detach().movedim(1 if data_format == "channels_first" else -1, -1)
            if values.shape[-1] >= LEAST_UNITS:
                inputs, shares = unit_shares(curve, values)
                copied: Any = self._meter.copy(shares)
                batch.waiting.append(Units(curve, path, (path, batch.matrix), inputs, copied))

    def _before_update(
        self, optimizer: Any, batch: _Batch, grads: Any, unclipped: Any, weights: Any
    ) -> None:
        anatomy = batch.anatomy
        ours = [
            (anatomy.names[id(w)], at) for at, w in enumerate(weights) if id(w) in anatomy.names
        ]
        norms = self._meter.norms([unclipped[at] for _, at in ours])
        batch.grads.update(zip((name for name, _ in ours), norms, strict=True))
        if not batch.weights and (batch.sampled or self._meter.in_doubt):
            batch.weights = self._norms(anatomy.weights)
        if not batch.sampled:
            return
        batch.held.update(map(id, variables_of(optimizer)))
        batch.rates.append(self._meter.norm(keras.ops.convert_to_tensor(optimizer.learning_rate)))
        for name in anatomy.weights.keys() - batch.samples.keys():
            value = anatomy.weights[name].value
            batch.samples[name] = [self._sample(value, value), None, None]
        for name, at in ours:
            value = weights[at].value
            batch.samples[name] = [self._sample(value, value), None, self._sample(grads[at], value)]

    def _after_update(self, batch: _Batch, weights: Any) -> None:
        for weight in weights if batch.sampled else ():
            if name := batch.anatomy.names.get(id(weight)):
                batch.samples[name][1] = self._sample(weight.value, weight.value)

    def _sample(self, tensor: Any, layout: Any) -> Any:
        values = spaced(tensor, layout)
        return None if values is None else self._meter.copy(values)

    def _norms(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        norms = self._meter.norms([weight.value for weight in weights.values()])
        return dict(zip(weights, norms, strict=True))


def _activation(layer: Any) -> Any:
    """What the output has last been through, as far as Keras's own layers tell."""
    if isinstance(layer, keras.layers.ReLU):
        return keras.activations.relu
    is_builtin = type(layer).__module__.startswith("keras.")
    return getattr(layer, "activation", None) if is_builtin else None


def _pulse(batch: _Batch) -> Pulse:
    anatomy = batch.anatomy
    grads, weights, buffers = (
        {name: known(norm) for name, norm in norms.items()}
        for norms in (batch.grads, batch.weights, batch.buffers)
    )
    calls = [Call(*map(known, call)) for call in batch.calls]
    inputs, whole = list(map(known, batch.inputs)), len(calls) < MOST_CALLS
    pulse = Pulse(batch.step, batch.age, anatomy.parts, grads, calls, inputs, whole)
    pulse.weights, pulse.buffers, pulse.running = weights, buffers, anatomy.running
    changes = {}
    for name, weight in anatomy.weights.items() if batch.samples else ():
        before, after, grad = map(known, batch.samples[name])
        if before is not None:
            with np.errstate(all="ignore"):
                changes[name] = Change.of(before, after, grad, id(weight) in batch.held, False)
    pulse.changes, pulse.rate = changes, max(map(known, batch.rates), default=None)
    pulse.units = [one._replace(shares=known(one.shares)) for one in batch.units.values()]
    return pulse
