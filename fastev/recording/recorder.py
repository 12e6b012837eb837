"""A writer's pipeline, with what it remembers about its tags."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from fastev._proto.wire_pb2 import Event, Summary
from fastev.arguments import Stamp, tag_text
from fastev.diagnostics import warn
from fastev.events.pipeline import Job, Output, Pipeline
from fastev.events.records import MAX_EVENT_BYTES
from fastev.events.scalars import Series, series

MAX_TAGS = 1 << 14
"""How many tags are remembered. Past that the memory starts afresh, so it stays bounded."""


class Recorder:
    """Jobs may refer to this, but never to the writer, which closes when it is collected."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.series: dict[str, Series] = {}
        """Scalar tags of the main run that have been checked."""
        self.nonfinite_tags: set[str] = set()
        """Histograms that have had a NaN or an infinity. Used in the background only."""
        self._kinds: dict[tuple[str, str], str] = {}
        self._said: set[object] = set()

    def tag(self, tag: Any, kind: str, run: str = "") -> str:
        """Check a tag, and warn if it has been used for another kind of data."""
        text = tag_text(tag)
        known = self._kinds.get((run, text))
        if known is None:
            if len(self._kinds) >= MAX_TAGS:
                self._kinds.clear()
                self.series.clear()
            self._kinds[run, text] = kind
        elif known != kind:
            self.warn_once(
                f"the tag {text!r} is used for both {known} and {kind} data, which hides one or "
                "both in TensorBoard; give each a tag of its own"
            )
        return text

    def scalar_series(self, tag: Any, run: str = "") -> Series:
        """Check a scalar's tag."""
        found = self.series.get(tag) if type(tag) is str and not run else None
        if found is None:
            text = self.tag(tag, "scalar", run)
            found = series(run, text)
            if not run:
                self.series[text] = found
        return found

    def warn_once(self, message: str) -> None:
        if message not in self._said:
            if len(self._said) >= MAX_TAGS:
                self._said.clear()
            self._said.add(message)
            warn(message)

    def defer(
        self,
        tag: str,
        build: Callable[[], Iterable[Output]],
        stamp: Stamp,
        nbytes: int = 0,
        run: str = "",
    ) -> None:
        """Write what `build` returns, calling it in the background in the order of logging.

        `build` must not read anything that the user can change, and keeps `nbytes` alive.
        """
        self.pipeline.submit(Job(tag, build, stamp.step, stamp.wall_time, run, nbytes))

    def write(self, tag: str, message: Summary | Event, stamp: Stamp, run: str = "") -> None:
        """Write a finished message."""
        self.defer(tag, lambda: (message,), stamp, message.ByteSize(), run)


def check_event_size(nbytes: int) -> None:
    """Refuse an event before it is built."""
    if nbytes > MAX_EVENT_BYTES:
        raise ValueError(f"{nbytes:,} bytes are past the 2 GiB that an event can hold; log less")
