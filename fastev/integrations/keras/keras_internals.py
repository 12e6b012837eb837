"""Every private name of Keras that fastev uses, its patch of Keras, and what is done without them.

`tests/integrations/test_internals.py` hides each name in turn.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras

_UPDATE, _CLIP = "_backend_update_step", "_clip_gradients"


def sublayers(layer: Any) -> list[Any]:
    """The layers directly in this one. Missing: those that are found among its attributes."""
    if flatten := getattr(layer, "_flatten_layers", None):
        return list(flatten(include_self=False, recursive=False))
    found = {id(one): one for one in _layers_in(list(vars(layer).values()), depth=4)}
    return list(found.values())


def _layers_in(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, keras.Layer):
        yield value
    elif depth and isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _layers_in(part, depth - 1)


def own_weights(layer: Any) -> list[Any]:
    """The weights that the layer holds itself. Missing: those that none of its sublayers has."""
    kinds = [getattr(layer, x, None) for x in ("_trainable_variables", "_non_trainable_variables")]
    if kinds[0] is not None and kinds[1] is not None:
        return [*kinds[0], *kinds[1]]
    below = {id(weight) for child in sublayers(layer) for weight in child.weights}
    return [weight for weight in layer.weights if id(weight) not in below]


def why_no_updates(optimizer: Any) -> str:
    """Empty if `around_update` works. Missing: no gradients, and one warning."""
    if hasattr(optimizer, _UPDATE):
        return ""
    return f"Keras {keras.__version__} lacks Optimizer.{_UPDATE}; try a newer fastev"


def variables_of(optimizer: Any) -> list[Any]:
    """The weights that it was built for. Missing: none, so none is found to be untrained."""
    return getattr(optimizer, "_trainable_variables", [])


@contextlib.contextmanager
def around_update(
    optimizer: Any,
    before: Callable[[Any, Any, Any], None],
    after: Callable[[Any], None] = lambda weights: None,
) -> Iterator[None]:
    """A patch that calls `before(grads, unclipped, weights)` and `after(weights)`.

    Gradients are accumulated and unscaled. Without `_clip_gradients`, both kinds are clipped.
    """
    update, clip = getattr(optimizer, _UPDATE), getattr(optimizer, _CLIP, list)
    unclipped: list[Any] = []

    def clipping(grads: Any) -> Any:
        unclipped[:] = grads
        return clip(grads)

    def updating(grads: Any, weights: Any, *args: Any, **kwargs: Any) -> Any:
        before(grads, unclipped or grads, weights)
        unclipped.clear()
        result = update(grads, weights, *args, **kwargs)
        after(weights)
        return result

    table = vars(optimizer)
    own = {name: table[name] for name in (_UPDATE, _CLIP) if name in table}
    try:
        table.update({_UPDATE: updating, _CLIP: clipping})
        yield
    finally:
        table.pop(_UPDATE, None)
        table.pop(_CLIP, None)
        table.update(own)


def around_next_step(model: Any, block: contextlib.AbstractContextManager[object]) -> None:
    """A patch that runs one training step in `block`. No callback runs if a step raises."""
    train = model.train_function

    def train_once(*args: Any, **kwargs: Any) -> Any:
        model.train_function = train
        with block:
            return train(*args, **kwargs)

    model.train_function = train_once
