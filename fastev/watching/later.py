"""Measurements that are still on a device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Later:
    """`finish` makes the measurement of the tensors' values, which it is given in one row."""

    __slots__ = ("__weakref__", "_fetch", "_finish", "tensors")

    def __init__(self, tensors: list[Any], finish: Callable[[Any], Any]) -> None:
        self.tensors, self._finish = tensors, finish
        self._fetch: Callable[[], Any]

    @staticmethod
    def joining(parts: list[Any], finish: Callable[[Any], Any]) -> Later:
        """One that is made of other measurements."""
        whole = Later([], finish)
        whole._fetch = lambda: known(parts)
        return whole

    def expect(self, download: Any, start: int, size: int) -> int:
        """Its values will be in this part of a download. Returns where that ends."""
        self._fetch = lambda: download.wait()[start : start + size].astype(float)
        self.tensors = []
        return start + size


def known(value: Any) -> Any:
    """The same lists, tuples and dicts with each measurement's value. All must have been sent."""
    kind = type(value)
    if kind is Later:
        return value._finish(value._fetch())
    if kind is list:
        return value if set(map(type, value)) <= {float} else list(map(known, value))
    if kind is dict:
        return {key: known(one) for key, one in value.items()}
    if isinstance(value, tuple):
        return tuple.__new__(kind, map(known, value))
    return value
