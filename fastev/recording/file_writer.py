"""The way in for libraries that build their own messages."""

from __future__ import annotations

import math
import os
import sys
from typing import Any, TypeVar

from google.protobuf.message import DecodeError

from fastev._proto.wire_pb2 import Event, Summary, TaggedRunMetadata
from fastev.inputs.arguments import stamp
from fastev.inputs.arrays import describe
from fastev.recording.recorder import Recorder, check_event_size
from fastev.runtime.diagnostics import naming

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

    def __init__(self, recorder: Recorder, log_dir: str, strict: bool, run: str = "") -> None:
        self._recorder = recorder
        self._logdir = log_dir
        self._strict = strict
        self._run = run

    def for_run(self, run: str) -> FileWriter:
        """The one for a sub-run."""
        return FileWriter(self._recorder, f"{self._logdir}/{run}", self._strict, run)

    def get_logdir(self) -> str:
        """The run's directory."""
        return self._logdir

    @property
    def event_writer(self) -> FileWriter:
        """torch and tensorboardX have further layers here. This object serves as each."""
        return self

    _ev_writer = event_writer

    @property
    def _file_name(self) -> str:
        """The run's latest file, with all that was logged. Programs read this to upload it."""
        return os.path.join(self._logdir, self._recorder.pipeline.event_file(self._run) or "")

    def add_summary(
        self, summary: Any, global_step: int | None = None, walltime: float | None = None
    ) -> None:
        """Log a `Summary`."""
        with naming("summary"):
            own = _own(Summary, summary)
            self._recorder.write(
                self._checked_tag(own), own, stamp(global_step, walltime), self._run
            )

    def add_event(self, event: Any, step: int | None = None, walltime: float | None = None) -> None:
        """Log an `Event`. It keeps its own step and time unless others are given."""
        with naming("event"):
            own = _own(Event, event)
            if walltime is None and own.wall_time and math.isfinite(own.wall_time):
                walltime = own.wall_time
            when = stamp(own.step if step is None else step, walltime)
            own.step, own.wall_time = when
            self._recorder.write(self._checked_tag(own.summary), own, when, self._run)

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
            self._recorder.write("graph", event, stamp(None, walltime), self._run)

    def flush(self) -> None:
        """As `SummaryWriter.flush`."""
        self._recorder.pipeline.flush(self._strict and sys.exc_info()[0] is None)

    def close(self) -> None:
        """As `SummaryWriter.close`."""
        self._recorder.pipeline.close(self._strict and sys.exc_info()[0] is None)

    def reopen(self) -> None:
        """Has nothing to do, since logging reopens."""

    def _checked_tag(self, summary: Summary) -> str:
        """Note the kind of each value, and return a name for the whole."""
        for value in summary.value:
            field = value.WhichOneof("value")
            kind = value.metadata.plugin_data.plugin_name or (field != "tensor" and field)
            if kind:  # Only the first tensor of a tag has to say what it is.
                self._recorder.tag(value.tag, _KINDS.get(kind, kind), self._run)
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
    except (DecodeError, UnicodeDecodeError):
        raise ValueError(
            f"expected a serialised {kind.__name__}, got {describe(message)}"
        ) from None
