"""A Keras model in the terms of the rules."""

from __future__ import annotations

import math
from typing import Any

import keras

from fastev.checks.pulse import Part
from fastev.integrations._keras_internals import own_weights, sublayers
from fastev.integrations._keras_weights import named_layers, named_weights

_VECTORS = ("bias", "gamma", "beta")  # Keras may give them several axes.
_LARGEST_BUFFER = 1 << 16


class Anatomy:
    """A block is a layer that is directly in the model, or in one of its sub-models."""

    def __init__(self, model: Any) -> None:
        self.layers = named_layers(model)
        self.blocks: dict[str, Any] = {}
        paths = {id(layer): path for path, layer in self.layers.items()}
        homes: dict[int, tuple[Any, str, str]] = {}

        def visit(parent: Any, block: str) -> None:
            for layer in sublayers(parent):
                if (path := paths.pop(id(layer), None)) is not None:
                    if not (block or isinstance(layer, keras.Model)):
                        self.blocks[path] = layer
                    inside = path if path in self.blocks else block
                    for weight in own_weights(layer):
                        homes.setdefault(id(weight), (layer, path, inside))
                    visit(layer, inside)

        visit(model, "")
        trainable = set(map(id, model.trainable_weights))
        self.weights: dict[str, Any] = {}  # Those that are trained.
        self.buffers: dict[str, Any] = {}  # The others that are small, such as moving statistics.
        self.parts: dict[str, Part] = {}
        running = []
        for name, weight in named_weights(model).items():
            if not (keras.backend.is_float_dtype(weight.dtype) and all(weight.shape)):
                continue
            layer, module, block = homes.get(id(weight), (None, "", ""))
            if id(weight) in trainable:
                self.weights[name] = weight
                is_table = isinstance(layer, keras.layers.Embedding)
                self.parts[name] = Part(
                    module or name, block or name, _shape(weight), weight.dtype, True, is_table
                )
            elif math.prod(weight.shape) <= _LARGEST_BUFFER:
                self.buffers[name] = weight
                running += [name] * isinstance(layer, keras.layers.BatchNormalization)
        self.running = frozenset(running)
        self.names = {id(weight): name for name, weight in self.weights.items()}


def _shape(weight: Any) -> tuple[int, ...]:
    """With the outputs first, as in torch."""
    shape = tuple(weight.shape)
    return (math.prod(shape),) if weight.name in _VECTORS else shape[-1:] + shape[:-1]
