"""The PR Curves dashboard. Column `i` of T is for the threshold `i / (T - 1)`."""

from __future__ import annotations

import numpy as np

from fastev._proto.plugins_pb2 import PrCurvePluginData
from fastev._proto.wire_pb2 import DT_FLOAT, Summary, TensorProto
from fastev.inputs.arrays import Array
from fastev.summaries.tensors import plugin_summary, shape_proto


def curve(labels: Array, scores: Array, weights: Array, thresholds: int) -> Array:
    """The rows TP, FP, TN, FN, precision and recall, from flat arrays."""
    scaled = scores.astype(np.result_type(scores.dtype, np.float32)) * (thresholds - 1)
    passed = scaled.astype(np.intp).clip(0, thresholds - 1)
    positive = labels.astype(np.float64)
    true, false = (
        np.bincount(passed, share * weights, thresholds)[::-1].cumsum()[::-1]
        for share in (positive, 1 - positive)
    )
    precision, recall = _ratio(true, true + false), _ratio(true, true[:1])
    return np.stack([true, false, false[0] - false, true[0] - true, precision, recall])


def _ratio(part: Array, whole: Array) -> Array:
    return part / np.where(whole > 0, whole, 1)


def curve_summary(tag: str, rows: Array) -> Summary:
    values = rows.astype(np.float64).ravel().tolist()
    tensor = TensorProto(dtype=DT_FLOAT, tensor_shape=shape_proto(rows.shape), float_val=values)
    content = PrCurvePluginData(num_thresholds=rows.shape[1]).SerializeToString()
    return plugin_summary(tag, "pr_curves", tensor, content)
