"""Checks of the arguments that all `add_*` methods share."""

from __future__ import annotations

import contextlib
import math
import operator
import time
from typing import Any, NamedTuple

from fastev.inputs.arrays import describe, is_tensor, to_float, to_numpy

STEP_LIMIT = 2**63


class Stamp(NamedTuple):
    step: int
    wall_time: float


def stamp(global_step: Any, walltime: Any = None) -> Stamp:
    wall_time = time.time() if walltime is None else to_float(walltime)
    if not math.isfinite(wall_time):  # A NaN ends the file for TensorBoard's default loader.
        raise ValueError(f"walltime must be finite seconds since 1970, got {wall_time}")
    return Stamp(step_number(global_step), wall_time)


def step_number(step: Any) -> int:
    """As in torch, None is step 0 and a fraction is cut off."""
    try:
        number = 0 if step is None else int(step.item() if hasattr(step, "item") else step)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise TypeError(f"the step must be an integer, got {describe(step)}") from None
    if not -STEP_LIMIT <= number < STEP_LIMIT:
        raise ValueError(f"the step must fit in 64 bits, got {number}")
    return number


def utf8(text: Any, what: str) -> bytes:
    """Valid UTF-8, which the readers insist on. What cannot be that is kept as an escape."""
    if isinstance(text, bytes):
        text = text.decode(errors="backslashreplace")
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a string, got {describe(text)}")
    return text.encode(errors="backslashreplace")


def tag_text(tag: Any) -> str:
    return tag if type(tag) is str and tag.isascii() else utf8(tag, "a tag").decode()


def positive_int(value: Any, what: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be a positive integer, got {describe(value)}") from None
    if number < 1:
        raise ValueError(f"{what} must be a positive integer, got {number}")
    return number


def items(mapping: Any, what: str) -> list[tuple[Any, Any]]:
    if not hasattr(mapping, "items"):
        raise TypeError(f"{what} must be a mapping such as a dict, got {describe(mapping)}")
    return list(mapping.items())


def positive_float(value: Any, what: str) -> float:
    try:
        number = to_float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{what} must be a positive number, got {describe(value)}") from None
    if not 0 < number < math.inf:
        raise ValueError(f"{what} must be a positive number, got {number}")
    return number


def value_count(values: Any) -> int:
    """How many values an array or tensor has, without making a sparse or expanded one dense."""
    if is_tensor(values):
        return values.numel()
    return math.prod(getattr(values, "shape", (0,)))


def label_text(label: Any) -> str:
    """Any value as the user would read it: a tensor that holds 3 gives "3"."""
    if is_tensor(label):
        label = to_numpy(label)
    return tag_text(label if isinstance(label, bytes) else str(label))


def entries(values: Any, what: str) -> list[Any]:
    """The entries of a sequence, or the rows of an array, tensor or table."""
    if hasattr(values, "__array__"):
        values = to_numpy(values)
    if not isinstance(values, str | bytes):
        with contextlib.suppress(TypeError):
            return list(values)
    raise TypeError(f"{what} must be a list, an array or a tensor, got {describe(values)}")


def labels_for(count: int, labels: Any, what: str) -> list[str]:
    """The text of one label for each of `count` things."""
    texts = [labels] if isinstance(labels, str) else entries(labels, what)
    if len(texts) != count:
        raise ValueError(f"expected {count} {what}, got {len(texts)}")
    return [label_text(text) for text in texts]
