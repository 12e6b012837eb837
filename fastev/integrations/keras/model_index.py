"""A Keras model's names and blocks, as `watching.model_index` gives those of a torch model."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras

from fastev.checks.events import ModuleInfo
from fastev.checks.step_record import ParameterInfo
from fastev.integrations.keras.keras_internals import own_weights, sublayers
from fastev.integrations.keras.weights import named_layers, named_weights

_VECTORS = ("bias", "gamma", "beta")  # Keras may give them several axes.
_LARGEST_BUFFER = 1 << 16
_CURVES = {"relu": "relu", "relu6": "relu", "tanh": "tanh", "sigmoid": "sigmoid"}


class KerasIndex:
    """A block is a layer that is directly in the model, or in one of its sub-models.

    `values` gives what the meter is shown of a variable. `missing` is that of each record.
    """

    def __init__(
        self, model: Callable[[], Any], values: Callable[[Any], Any], missing: dict[str, str]
    ) -> None:
        self.model, self.missing, self._values = model, missing, values
        self.why_no_passes = missing.get("calls", "")
        self.refresh()

    def refresh(self) -> None:
        model = self.model()
        paths = {id(layer): path for path, layer in named_layers(model).items()}
        homes: dict[int, tuple[Any, str, str]] = {}
        self.modules: list[tuple[Any, ModuleInfo]] = []

        def visit(parent: Any, block: str) -> None:
            for layer in sublayers(parent):
                if (path := paths.pop(id(layer), None)) is not None:
                    is_block = not (block or isinstance(layer, keras.Model))
                    self.modules.append((layer, _module_info(layer, path, is_block)))
                    inside = path if is_block else block
                    for weight in own_weights(layer):
                        homes.setdefault(id(weight), (layer, path, inside))
                    visit(layer, inside)

        visit(model, "")
        trainable = set(map(id, model.trainable_weights))
        self._trained: dict[str, Any] = {}
        self._buffers: dict[str, Any] = {}  # The others that are small, such as moving statistics.
        self.infos: dict[str, ParameterInfo] = {}
        running = []
        for name, weight in named_weights(model).items():
            if not (keras.backend.is_float_dtype(weight.dtype) and all(weight.shape)):
                continue
            layer, module, block = homes.get(id(weight), (None, "", ""))
            if id(weight) in trainable:
                self._trained[name] = weight
                facts = (
                    _shape(weight),
                    weight.dtype,
                    True,
                    isinstance(layer, keras.layers.Embedding),
                )
                self.infos[name] = ParameterInfo(module or name, block or name, *facts)
            elif math.prod(weight.shape) <= _LARGEST_BUFFER:
                self._buffers[name] = weight
                running += [name] * isinstance(layer, keras.layers.BatchNormalization)
        self.names, self.running = list(self._trained), frozenset(running)
        self.name_of = {id(weight): name for name, weight in self._trained.items()}

    def weights(self) -> list[Any]:
        return list(map(self._values, self._trained.values()))

    def buffers(self) -> tuple[list[str], list[Any]]:
        return list(self._buffers), list(map(self._values, self._buffers.values()))

    def readable(
        self, names: Any = None, weights: Any = None, **_: bool
    ) -> tuple[Sequence[str], Any]:
        return (self.names, self.weights()) if names is None else (names, weights)


def _module_info(layer: Any, path: str, is_block: bool) -> ModuleInfo:
    is_builtin = type(layer).__module__.startswith("keras.")
    function = getattr(layer, "activation", None) if is_builtin else None
    activation = (
        "relu" if isinstance(layer, keras.layers.ReLU) else getattr(function, "__name__", "")
    )
    info = ModuleInfo(path, path, is_block, _CURVES.get(activation, ""))
    info.has_matrix = any(len(weight.shape) > 1 for weight in layer.weights)
    info.channels_first = getattr(layer, "data_format", None) == "channels_first"
    info.rescales = not layer.trainable_weights or activation in ("softmax", "sigmoid")
    return info


def _shape(weight: Any) -> tuple[int, ...]:
    """With the outputs first, as in torch."""
    shape = tuple(weight.shape)
    return (math.prod(shape),) if weight.name in _VECTORS else shape[-1:] + shape[:-1]
