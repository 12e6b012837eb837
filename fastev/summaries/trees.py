"""Nested values as flat ones, each named by the keys that lead to it, joined with "/"."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from fastev.histogram import Histogram
from fastev.inputs.arguments import items, label_text, tag_text

Pairs: TypeAlias = list[tuple[Any, Any]]
Split: TypeAlias = Callable[[Any], Pairs | None]
"""Gives the keys and parts of a container, and None for a single value."""

_DEEPEST = 32
_NUMBERS = frozenset([float, int, bool])


def leaves(pairs: Pairs, split: Split, what: str) -> dict[str, Any]:
    """Each single value by its name."""
    flat: dict[str, Any] = {}
    for name, value in _walk(pairs, split, ()):
        if name in flat:
            raise ValueError(f"{what} has two entries named {name!r}; rename one")
        flat[name] = value
    return flat


def _walk(pairs: Pairs, split: Split, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if len(path) > _DEEPEST:
        raise ValueError(f"{path[0]!r} contains itself, or is nested over {_DEEPEST} deep")
    for key, value in pairs:
        here = (*path, tag_text(key) if isinstance(key, str) else label_text(key))
        if (parts := split(value)) is None:
            yield "/".join(here), value
        else:
            yield from _walk(parts, split, here)


def tagged(tree: Any, what: str, *, arrays: bool) -> Pairs:
    """The tags and values of a tree of numbers or, with `arrays`, of things to count."""

    def split(value: Any) -> Pairs | None:
        parts = _parts(value, arrays)
        return parts and [pair for pair in parts if not _is_nothing(pair[1])]

    if hasattr(tree, "items") or (pairs := split(tree)) is None:
        pairs = items(tree, what)
        if all(type(value) is float or _parts(value, arrays) is None for _, value in pairs):
            return pairs
    return list(leaves(pairs, split, what).items())


def _is_nothing(value: Any) -> bool:
    """What JAX puts in the place of a frozen parameter or of a layer that has none."""
    return value is None or (type(value) is tuple and not value)


def _parts(value: Any, arrays: bool, depth: int = 0) -> Pairs | None:
    kind = type(value)
    if hasattr(kind, "__array__") or hasattr(kind, "tocoo") or isinstance(value, type):
        return None
    if hasattr(kind, "items"):
        return list(value.items())
    if isinstance(value, list | tuple):
        return _members(value, arrays, depth)
    if dataclasses.is_dataclass(value) and not isinstance(value, Histogram):
        return [(f.name, getattr(value, f.name, None)) for f in _data_fields(value)]
    return None


def _members(values: Any, arrays: bool, depth: int) -> Pairs | None:
    """A sequence is a single value if its members can make one array."""
    all_numbers = set(map(type, values)) <= _NUMBERS
    if hasattr(values, "_fields") and not (arrays and values and all_numbers):
        return list(zip(values._fields, values, strict=True))
    if all_numbers:
        return None
    shapes = {tuple(one.shape) for one in values if hasattr(one, "shape")}
    is_split = (
        depth > _DEEPEST
        or len(shapes) > 1
        or (shapes and any(map(_is_nothing, values)))
        or any(_parts(one, arrays, depth + 1) is not None for one in values)
    )
    return list(enumerate(values)) if is_split else None


def _data_fields(value: Any) -> Iterator[dataclasses.Field[Any]]:
    """All but the settings, as JAX, Equinox and Flax mark them."""
    for field in dataclasses.fields(value):
        if not field.metadata.get("static") and field.metadata.get("pytree_node", True):
            yield field
