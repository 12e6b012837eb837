"""The Custom Scalars dashboard."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from typing import Any

from fastev._proto.plugins_pb2 import Layout
from fastev._proto.wire_pb2 import DT_STRING, Summary, TensorProto
from fastev.inputs.arguments import entries, items, label_text, tag_text
from fastev.inputs.arrays import describe
from fastev.summaries.tensors import plugin_summary, shape_proto

TAG = "custom_scalars__config__"


def charts(layout: Any) -> list[tuple[str, Layout.Chart]]:
    """Each chart of `{category: {title: [kind, tags]}}`, with its category."""
    return [
        (label_text(category), _chart(label_text(title), chart))
        for category, titles in items(layout, "layout")
        for title, chart in items(titles, f"the category {category!r}")
    ]


def _chart(title: str, chart: Any) -> Layout.Chart:
    is_pair = isinstance(chart, list | tuple) and len(chart) == 2
    kind = str(chart[0]).lower() if is_pair else None
    if kind not in ("multiline", "margin"):
        raise ValueError(
            f'the chart {title!r} must be ["Multiline", tags] or ["Margin", tags], '
            f"got {describe(chart)}"
        )
    given = [chart[1]] if isinstance(chart[1], str) else entries(chart[1], "tags")
    tags = [tag_text(tag) for tag in given]
    if kind == "multiline":
        return Layout.Chart(title=title, multiline=Layout.Multiline(tag=map(_pattern, tags)))
    if len(tags) != 3:
        raise ValueError(f"the chart {title!r} needs the tags [value, lower, upper], got {tags}")
    series = Layout.Margin.Series(value=tags[0], lower=tags[1], upper=tags[2])
    return Layout.Chart(title=title, margin=Layout.Margin(series=[series]))


def _pattern(tag: str) -> str:
    """TensorBoard reads a line's tag as a regular expression. This also finds the tag itself."""
    with contextlib.suppress(re.error):
        return tag if re.match(tag, tag) else f"{tag}|{re.escape(tag)}"
    return re.escape(tag)


def layout_summary(placed: Iterable[tuple[str, Layout.Chart]]) -> Summary:
    categories: dict[str, list[Layout.Chart]] = {}
    for category, chart in placed:
        categories.setdefault(category, []).append(chart)
    layout = Layout(category=[Layout.Category(title=t, chart=c) for t, c in categories.items()])
    content = [layout.SerializeToString()]
    tensor = TensorProto(dtype=DT_STRING, string_val=content, tensor_shape=shape_proto([]))
    return plugin_summary(TAG, "custom_scalars", tensor)
