"""What the rules can be shown on any backend: a sample of each weight, between batches.

Taking one makes JAX gather the model's state. So all weights are sampled only around the first
batch, and the next ones while a rule is curious. Later only the buffers are, with the histograms.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from fastev.checks.pulse import Change, Pulse
from fastev.inputs.arrays import Array
from fastev.integrations._keras_anatomy import Anatomy
from fastev.integrations._keras_weights import values_of

_VALUES = 4096


class WeightSamples:
    def __init__(self, model: Callable[[], Any], period: int) -> None:
        self._model, self._period = model, period
        self._age, self._anatomy = 0, Anatomy(model())
        self._before: tuple[dict[str, Array], dict[str, Array]] | None = None

    def before_batch(self, step: int, curious: bool) -> None:
        if curious or not self._age:
            anatomy = self._anatomy = Anatomy(self._model())
            self._before = _samples(anatomy.weights), _samples(anatomy.buffers)

    def after_batch(self, step: int, urgent: bool) -> Iterator[Pulse]:
        if self._before is None:
            return
        (weights, buffers), self._before, model = self._before, None, self._model()
        self._anatomy = Anatomy(model)  # The first batch may have built some layers.
        pulse = self._pulse(step, weights, buffers)
        if getattr(model, "steps_per_execution", 1) == 1:  # Or the change is that of several steps.
            after = _samples({name: self._anatomy.weights[name] for name in weights})
            with np.errstate(all="ignore"):
                pulse.changes = {
                    name: Change.of(weights[name], after[name], None, False, False)
                    for name in weights
                }
        yield pulse

    def after_epoch(self, step: int, epoch: int) -> Iterator[Pulse]:
        if epoch % self._period == 0:
            yield self._pulse(step, {}, _samples(self._anatomy.buffers))

    def _pulse(self, step: int, weights: dict[str, Array], buffers: dict[str, Array]) -> Pulse:
        pulse = Pulse(step, self._age, self._anatomy.parts, {})
        pulse.weights, pulse.buffers = _norms(weights), _norms(buffers)
        self._age += 1
        return pulse


def _samples(weights: Mapping[str, Any]) -> dict[str, Array]:
    found = {}
    for name, weight in weights.items():
        flat = values_of(weight).reshape(-1)
        sample = flat[:: math.ceil(len(flat) / _VALUES)]
        host = sample if isinstance(sample, np.ndarray) else keras.ops.convert_to_numpy(sample)
        found[name] = host.astype(np.float64)
    return found


def _norms(samples: Mapping[str, Array]) -> dict[str, float]:
    return {name: math.sqrt(np.vdot(values, values)) for name, values in samples.items()}
