"""Storing a finding: as text for people, and as its fields for readers."""

from __future__ import annotations

import re

from fastev._proto.wire_pb2 import DT_STRING, TensorProto
from fastev.checks import nonfinite, tags
from fastev.checks.findings import Finding, encoded
from fastev.inputs.arguments import stamp
from fastev.recording.recorder import Recorder
from fastev.summaries import text
from fastev.summaries.tensors import plugin_summary, shape_proto

_TENSOR_CLASS = 2  # Without it, TensorBoard's loaders drop the values of a plugin that they lack.


def log_finding(
    recorder: Recorder, prefix: str, finding: Finding, broken: dict[str, list[str]]
) -> None:
    """`broken` has the tags with values that are not finite, by kind."""
    step = max(finding.step, recorder.finding_steps.get(prefix, finding.step - 1) + 1)
    recorder.finding_steps[prefix] = step
    message = _literal(finding.message)
    markdown = f"**{finding.kind}** at step {finding.step}: {message}"
    summary = text.text_summary(prefix + tags.FINDINGS + text.SUFFIX, markdown.encode())
    fields = TensorProto(
        dtype=DT_STRING, string_val=[encoded(finding)], tensor_shape=shape_proto([])
    )
    summary.MergeFrom(plugin_summary(prefix + tags.FINDING_FIELDS, tags.PLUGIN, fields))
    summary.value[-1].metadata.data_class = _TENSOR_CLASS
    recorder.write(tags.FINDINGS, summary, stamp(step))
    if finding.kind == "nonfinite" and recorder.first_time((tags.NONFINITE, prefix)):
        most = max(map(len, broken.values()), default=0)
        parts = nonfinite.describe(finding.step, broken, most, "`{}`", "\n\n").split("\n\n")
        markdown = "\n\n".join([parts[0], message, *parts[1:]])
        summary = text.text_summary(prefix + tags.NONFINITE + text.SUFFIX, markdown.encode())
        recorder.write(tags.NONFINITE, summary, stamp(finding.step))


def _literal(message: str) -> str:
    """Markdown that shows the message as it is. An underscore inside a word is no markup."""
    return re.sub(r"[&<>*`\[\]\\]|\b_|_\b", lambda found: f"&#{ord(found[0])};", message)
