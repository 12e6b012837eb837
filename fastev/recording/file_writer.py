"""The way in for libraries that build their own messages."""

from __future__ import annotations

import math
import sys
from typing import Any, TypeVar

from google.protobuf.message import DecodeError

from fastev._proto.wire_pb2 import Event, Summary, TaggedRunMetadata
from fastev.arguments import stamp
from fastev.arrays import describe
from fastev.diagnostics import naming
from fastev.recording.recorder import Recorder, check_event_size

_Message = TypeVar("_Message", Event, Summary)
_KINDS = {
    "simple_value": "scalar",
    "scalars": "scalar",
    "histo": "histogram",
    "histograms": "histogram",
    "images": "image",
    "pr_curves": "PR curve",
}


class FileWriter:
    """Takes the messages of TensorBoard, TensorFlow or tensorboardX, or their serialised bytes."""

    def __init__(self, recorder: Recorder, log_dir: str, strict: bool) -> None:
        self._recorder = recorder
        self._log_dir = log_dir
        self._strict = strict

    def get_logdir(self) -> str:
        """The log directory."""
        return self._log_dir

    def add_summary(
        self, summary: Any, global_step: int | None = None, walltime: float | None = None
    ) -> None:
        """Log a `Summary`."""
        with naming("summary"):
            own = _own(Summary, summary)
            self._recorder.write(self._checked_tag(own), own, stamp(global_step, walltime))

    def add_event(self, event: Any, step: int | None = None, walltime: float | None = None) -> None:
        """Log an `Event`. It keeps its own step and time unless others are given."""
        with naming("event"):
            own = _own(Event, event)
            if walltime is None and own.wall_time and math.isfinite(own.wall_time):
                walltime = own.wall_time
            when = stamp(own.step if step is None else step, walltime)
            own.step, own.wall_time = when
            self._recorder.write(self._checked_tag(own.summary), own, when)

    def add_graph(self, graph_profile: Any, walltime: float | None = None) -> None:
        """Log a pair of a `GraphDef` and its `RunMetadata`."""
        with naming("graph"):
            graph, profile = graph_profile
            metadata = TaggedRunMetadata(tag="step1", run_metadata=_wire("RunMetadata", profile))
        self.add_onnx_graph(graph, walltime)
        self.add_event(Event(tagged_run_metadata=metadata), None, walltime)

    def add_onnx_graph(self, graph: Any, walltime: float | None = None) -> None:
        """Log a `GraphDef`."""
        with naming("graph"):
            event = Event(graph_def=_wire("GraphDef", graph))
            self._recorder.write("graph", event, stamp(None, walltime))

    def flush(self) -> None:
        """As `SummaryWriter.flush`."""
        self._recorder.pipeline.flush(self._strict and sys.exc_info()[0] is None)

    def close(self) -> None:
        """As `SummaryWriter.close`."""
        self._recorder.pipeline.close(self._strict and sys.exc_info()[0] is None)

    def _checked_tag(self, summary: Summary) -> str:
        """Note the kind of each value, and return a name for the whole."""
        for value in summary.value:
            field = value.WhichOneof("value")
            kind = value.metadata.plugin_data.plugin_name or (field != "tensor" and field)
            if kind:  # Only the first tensor of a tag has to say what it is.
                self._recorder.tag(value.tag, _KINDS.get(kind, kind))
        return summary.value[0].tag if summary.value else "event"


def _wire(name: str, message: Any) -> bytes:
    if isinstance(message, bytes):
        check_event_size(len(message))
        return message
    if getattr(getattr(message, "DESCRIPTOR", None), "name", None) != name:
        raise TypeError(f"expected a {name} message or its bytes, got {describe(message)}")
    check_event_size(message.ByteSize())
    return bytes(message.SerializeToString())


def _own(kind: type[_Message], message: Any) -> _Message:
    """A copy in our own class. Protobuf keeps the fields that our schema lacks."""
    try:
        return kind.FromString(_wire(kind.__name__, message))
    except DecodeError:
        raise ValueError(
            f"expected a serialised {kind.__name__}, got {describe(message)}"
        ) from None
