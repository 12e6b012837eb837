"""Names for the layers and weights of a Keras model, and pictures of weights.

A variable's own `path` records the scopes that were open when it was built, so it repeats between
sub-models and leaves out wrappers. These names come from the tree of layers instead.
"""

from __future__ import annotations

import itertools
from typing import Any

import keras
import numpy as np

from fastev.inputs.arrays import Array, is_dtensor, is_tensor
from fastev.integrations.keras.keras_internals import own_weights, sublayers

_LONGEST_SIDE = 4096


def named_layers(model: Any) -> dict[str, Any]:
    """Every layer below `model`, once, parents before their children."""
    found: dict[str, Any] = {}
    seen = {id(model)}

    def visit(parent: Any, prefix: str) -> None:
        # Claim all children first, or a sibling that refers to one would get to name it.
        children = [child for child in sublayers(parent) if id(child) not in seen]
        seen.update(map(id, children))
        for child in children:
            path = _unused(prefix + child.name, found)
            found[path] = child
            visit(child, path + "/")

    visit(model, "")
    return found


def named_weights(model: Any) -> dict[str, Any]:
    """Every weight of `model`, once, under the name of the first layer that holds it itself."""
    found: dict[str, Any] = {}
    seen = set()
    layers = [("", model), *((f"{path}/", layer) for path, layer in named_layers(model).items())]
    own = [(at, own_weights(one)) for at, one in layers]
    for prefix, weights in [*own, ("", model.weights)]:  # A subclass may list further ones.
        for weight in weights:
            if id(weight) not in seen:
                seen.add(id(weight))
                found[_unused(prefix + weight.name, found)] = weight
    return found


def _unused(name: str, taken: dict[str, Any]) -> str:
    candidates = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(1)))
    return next(candidate for candidate in candidates if candidate not in taken)


def values_of(weight: Any) -> Any:
    """A torch tensor stays on its device. Sharded ones are gathered by Keras."""
    value = weight.value
    whole = is_tensor(value) and not is_dtensor(value)
    return value if whole else keras.ops.convert_to_numpy(value)


def picture(weight: Array) -> Array:
    """One grey pixel for each value: mid-grey for zero, white or black for the largest magnitude.

    A convolution's kernel becomes a grid of its windows, with a row and a column for each index of
    its last two axes. What is past `_LONGEST_SIDE` pixels is cut off.
    """
    if weight.ndim <= 2:
        matrix = np.atleast_2d(weight)
        wide = matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
        return _grey(wide[:_LONGEST_SIDE, :_LONGEST_SIDE])
    windows = weight.reshape(-1, *weight.shape[-3:])
    height, width = windows.shape[:2]
    windows = windows[:, :, : _LONGEST_SIDE // (height + 1) + 1, : _LONGEST_SIDE // (width + 1) + 1]
    rows, columns = windows.shape[2:]
    gap = int(height * width > 1)
    grid = np.zeros((rows, height + gap, columns, width + gap), np.uint8)
    grid[:, :height, :, :width] = _grey(windows).transpose(2, 0, 3, 1)
    flat = grid.reshape(rows * (height + gap), columns * (width + gap))
    return flat[: flat.shape[0] - gap, : flat.shape[1] - gap][:_LONGEST_SIDE, :_LONGEST_SIDE]


def _grey(values: Array) -> Array:
    finite = np.nan_to_num(values.astype(np.result_type(values, np.float32)), posinf=0, neginf=0)
    peak = np.abs(finite).max() or 1
    return np.asarray(np.rint((finite / peak + 1) * 127.5), np.uint8)
