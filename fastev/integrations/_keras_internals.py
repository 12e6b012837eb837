"""Every private name of Keras that fastev uses, its patch of Keras, and what is done without them.

`tests/integrations/test_internals.py` hides each name in turn.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras

_UPDATE = "_backend_update_step"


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
    """Empty if `before_update` works. Missing: no gradients, and one warning."""
    if hasattr(optimizer, _UPDATE):
        return ""
    return f"Keras {keras.__version__} lacks Optimizer.{_UPDATE}; try a newer fastev"


@contextlib.contextmanager
def before_update(optimizer: Any, hook: Callable[[Any, Any], None]) -> Iterator[None]:
    """A patch that calls `hook(grads, weights)` once these are accumulated, unscaled, clipped."""
    update, own = getattr(optimizer, _UPDATE), vars(optimizer).get(_UPDATE)

    def observed(grads: Any, weights: Any, *args: Any, **kwargs: Any) -> Any:
        hook(grads, weights)
        return update(grads, weights, *args, **kwargs)

    vars(optimizer)[_UPDATE] = observed
    try:
        yield
    finally:
        del vars(optimizer)[_UPDATE]
        if own is not None:
            vars(optimizer)[_UPDATE] = own


def around_next_step(model: Any, block: contextlib.AbstractContextManager[object]) -> None:
    """A patch that runs one training step in `block`. No callback runs if a step raises."""
    train = model.train_function

    def train_once(*args: Any, **kwargs: Any) -> Any:
        model.train_function = train
        with block:
            return train(*args, **kwargs)

    model.train_function = train_once
