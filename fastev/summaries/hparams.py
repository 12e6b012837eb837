"""The HParams dashboard.

No experiment summary is written. If a log directory holds any, TensorBoard takes the columns of all
runs from one of them. Without one, it shows the union of the runs' keys and metrics.
"""

from __future__ import annotations

import argparse
import dataclasses
import enum
import math
import numbers
import types
from typing import Any

from fastev._proto.plugins_pb2 import HParamsPluginData
from fastev._proto.wire_pb2 import Summary
from fastev.inputs.arguments import entries, items, label_text, value_count
from fastev.inputs.arrays import describe, to_numpy
from fastev.summaries.tensors import plugin_summary
from fastev.summaries.trees import Pairs, leaves

_MOST_LISTED = 1000
_Value = HParamsPluginData.Value


def flattened(mapping: Any, what: str) -> dict[str, Any]:
    """A nested mapping's values, each under its keys joined by "/"."""
    return leaves(items(_as_mapping(mapping), what), _entries, what)


def _as_mapping(value: Any) -> Any:
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return value


def _entries(value: Any) -> Pairs | None:
    inner = _as_mapping(value)
    is_mapping = hasattr(type(inner), "items") and not isinstance(inner, type)
    return list(inner.items()) if is_mapping else None


def check_domains(domains: Any, values: dict[str, Any]) -> None:
    """Domains are part of the experiment summary, so they are checked and not written."""
    for name, domain in flattened(domains, "hparam_domain_discrete").items():
        if name not in values:
            raise TypeError(f"hparam_domain_discrete names {name!r}, which is not in hparam_dict")
        entries(domain, f"the domain of {name!r}")


def session_summaries(values: dict[str, Any]) -> list[Summary]:
    start, end = HParamsPluginData(), HParamsPluginData()
    start.session_start_info.SetInParent()
    for name, value in values.items():
        if value is not None:  # An empty cell, which leaves the type of its column alone.
            start.session_start_info.hparams.add(key=name, value=_cell(_plain(value)))
    end.session_end_info.status = HParamsPluginData.SessionEnd.SUCCESS
    return [
        plugin_summary("_hparams_/session_start_info", "hparams", None, start.SerializeToString()),
        plugin_summary("_hparams_/session_end_info", "hparams", None, end.SerializeToString()),
    ]


def _plain(value: Any, depth: int = 0) -> Any:
    """The value with Python's own numbers and lists in place of arrays and tensors."""
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value, str | int | float) else value.name
    if isinstance(value, type):
        return value.__name__
    if hasattr(value, "__array__"):
        if value_count(value) > _MOST_LISTED:
            return describe(value)
        data = to_numpy(value)
        return data.item() if data.size == 1 else data.tolist()
    if isinstance(value, list | tuple) and depth < 4:
        parts = [_plain(part, depth + 1) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    if isinstance(value, set | frozenset):  # Its own order differs from run to run.
        return sorted((_plain(part, depth + 1) for part in value), key=repr)
    return value


def _cell(value: Any) -> HParamsPluginData.Value:
    if isinstance(value, bool):
        return _Value(bool_value=value)
    if isinstance(value, int) and abs(value) > 2**53:  # A float64 would change such a seed.
        return _Value(string_value=str(value))
    if isinstance(value, numbers.Real) and math.isfinite(value):  # TensorBoard hides the others.
        return _Value(number_value=float(value))
    return _Value(string_value=label_text(getattr(value, "__name__", value)))
